"""The Llama decoder. Mistral and Phi-3 add a window, Qwen2 biases, and Qwen3 norms on heads."""

import torch
from torch import Tensor

from redshard_kernels.linear import Linear
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import HeadNorms, Softmax
from redshard_server.models.base import ForwardBatch
from redshard_server.models.config import ModelConfig
from redshard_server.models.place import Place, Span
from redshard_server.models.rope import rope_table
from redshard_server.models.weights import Parts, Weights


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, place: Place, index: int) -> None:
        layer, hidden, eps = f"model.layers.{index}", Span.all(config.hidden), config.eps
        attention, mlp, size = f"{layer}.self_attn", f"{layer}.mlp", config.heads.size
        q, kv = (span.times(size) for span in place.head_spans(config.heads))
        inner = place.share(config.mlp, weights.unit)
        qkv: Parts = [(f"{attention}.{n}_proj", s) for n, s in zip("qkv", (q, kv, kv), strict=True)]
        gate_up: Parts = [(f"{mlp}.gate_proj", inner), (f"{mlp}.up_proj", inner)]
        if config.stacked:
            qkv = _stacked(f"{attention}.qkv_proj", qkv)
            gate_up = _stacked(f"{mlp}.gate_up_proj", gate_up)

        self.attention_norm = weights.norm(f"{layer}.input_layernorm", config.hidden, eps)
        self.qkv = weights.linear(qkv, hidden, config.qkv_bias)
        self.head_norms = (
            HeadNorms(*(weights.norm(f"{attention}.{name}_norm", size, eps) for name in "qk"))
            if config.head_norms
            else None
        )
        self.out = weights.linear([(f"{attention}.o_proj", hidden)], q, config.out_bias)
        self.mlp_norm = weights.norm(f"{layer}.post_attention_layernorm", config.hidden, eps)
        self.gate_up = weights.linear(gate_up, hidden, config.mlp_bias)
        self.down = weights.linear([(f"{mlp}.down_proj", hidden)], inner, config.mlp_bias)


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, ops: TorchOps, place: Place) -> None:
        self.config, self.weights, self.ops, self.place = config, weights, ops, place
        self.dtype, self.device = weights.dtype, weights.device
        own, hidden = place.layers(len(config.windows)), Span.all(config.hidden)
        self.heads, self.vocabulary = place.heads(config.heads), place.share(config.vocab)
        self.windows = config.windows[own.start : own.stop]
        self.rope = rope_table(config.rope, config.heads.size, config.max_length, weights.device)
        self.layers = [Layer(config, weights, place, index) for index in own]

        table, head = "model.embed_tokens.weight", "lm_head.weight"
        if config.tied and table not in weights.stored and head in weights.stored:
            table, head = head, table
        tied = config.tied and weights.redundant(head, table)
        if place.first or (place.last and tied):
            self.embedding = weights.tensor([(table, self.vocabulary)], hidden)
        if place.last:
            self.norm = weights.norm("model.norm", config.hidden, config.eps)
            self.head = (
                Linear(self.embedding)
                if tied
                else weights.linear([(head.removesuffix(".weight"), self.vocabulary)], hidden)
            )

    @property
    def weight_bytes(self) -> int:
        return self.weights.nbytes

    @property
    def step_bytes(self) -> int:
        linears = [self.head] if self.place.last else []
        for layer in self.layers:
            linears += (layer.qkv, layer.out, layer.gate_up, layer.down)
        return sum(linear.nbytes for linear in linears)

    def fill(self) -> None:
        self.weights.fill()

    def pack(self) -> None:
        pack = self.ops.products.pack
        if self.place.last:
            self.head = pack(self.head)
        for layer in self.layers:
            linears = (layer.qkv, layer.out, layer.gate_up, layer.down)
            layer.qkv, layer.out, layer.gate_up, layer.down = map(pack, linears)

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        ops, place = self.ops, self.place
        if place.first:
            self._embed(batch.tokens, x)
        for layer, (inputs, cache, attend) in zip(self.layers, batch.layers, strict=True):
            queries = ops.project_qkv(
                x, layer.attention_norm, layer.qkv, layer.head_norms, self.rope, inputs, cache
            )
            with place.adding_to(x):
                ops.project_add(attend(queries, Softmax()), layer.out, x)
            gated = ops.project_gated(x, layer.mlp_norm, layer.gate_up)
            with place.adding_to(x):
                ops.project_add(gated, layer.down, x)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.project(x, self.norm, self.head)

    def _embed(self, tokens: Tensor, x: Tensor) -> None:
        if self.place.ranks == 1:
            torch.index_select(self.embedding, 0, tokens, out=x)
            return
        own = tokens - self.vocabulary.start
        held = own.clamp(0, self.vocabulary.size - 1)
        torch.index_select(self.embedding, 0, held, out=x)
        self.place.sum(x.masked_fill_((held != own)[:, None], 0))


def _stacked(name: str, parts: Parts) -> Parts:
    """The same parts, where the checkpoint holds them all in one matrix."""
    wholes = [span.whole for _, span in parts]
    return [(name, s.within(sum(wholes), sum(wholes[:at]))) for at, (_, s) in enumerate(parts)]
