"""The two parts of a layer: a mixer of tokens, such as attention, and then a feed-forward part."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from redshard_kernels.linear import Linear
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import HeadNorms, Norm, Softmax
from redshard_server.models.base import ForwardBatch
from redshard_server.models.config import ModelConfig
from redshard_server.models.config_file import SLIDING
from redshard_server.models.place import Place, Span
from redshard_server.models.rope import rope_table
from redshard_server.models.weights import Parts, Weights


class Scope:
    """What the parts of one model share."""

    def __init__(self, config: ModelConfig, weights: Weights, ops: TorchOps, place: Place) -> None:
        self.config, self.weights, self.ops, self.place = config, weights, ops, place
        self.hidden = Span.all(config.hidden)
        self.rope = self._table(config.rope)
        self.local_rope = self._table(config.local_rope) if config.local_rope else None
        self.windows: list[int] = []
        self.state_floats = 0
        self._offset_gains: list[Tensor] = []

    def attends(self, window: int) -> int:
        """Declares an attention layer, and returns its index in `ForwardBatch.layers`."""
        self.windows.append(window)
        return len(self.windows) - 1

    def remembers(self, floats: int) -> slice:
        """Declares a recurrent layer, and returns its part of each state."""
        self.state_floats += floats
        return slice(self.state_floats - floats, self.state_floats)

    def norm(self, name: str, size: int | None = None) -> Norm:
        size, eps = size or self.config.hidden, self.config.eps
        if not self.config.gain_offset:
            return self.weights.norm(name, size, eps)
        # In 16 bits, adding the offset would round most of a small weight away.
        gain = self.weights.tensor([(f"{name}.weight", Span.all(size))], dtype=torch.float32)
        self._offset_gains.append(gain)
        return Norm(gain, eps)

    def fill(self) -> None:
        self.weights.fill()
        for gain in self._offset_gains:
            gain += self.config.gain_offset

    def add(self, y: Tensor, linear: Linear, x: Tensor) -> None:
        """Adds to `x` a product whose inputs the ranks share."""
        with self.place.adding_to(x):
            self.ops.project_add(y, linear, x)

    def _table(self, rope: dict[str, Any]) -> Tensor:
        return rope_table(rope, self.config.heads.size, self.config.max_length, self.weights.device)


class Part:
    """Is built from the scope, its layer's name in the checkpoint, and that layer's index."""

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        """Adds this part's output to the residual stream."""
        raise NotImplementedError

    @property
    def linears(self) -> dict[str, Linear]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Linear)}

    @property
    def step_bytes(self) -> int:
        return sum(linear.nbytes for linear in self.linears.values())

    def arrange(self, ops: TorchOps) -> None:
        for name, linear in self.linears.items():
            setattr(self, name, ops.products.arrange(linear))


class Branch(Part):
    """A part that begins with one norm and ends with one product."""

    scope: Scope
    norm: Norm
    out: Linear
    after: Norm
    """Only where the config has `sandwich`."""

    def inner(self, batch: ForwardBatch, x: Tensor, norm: Norm | None) -> Tensor:
        """What `out` multiplies. Without a `norm`, `x` is normed already."""
        raise NotImplementedError

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        self.scope.add(self.inner(batch, x, self.norm), self.out, x)


def forward_sandwiched(branches: Sequence[Branch], batch: ForwardBatch, x: Tensor) -> None:
    """The launch that norms and adds one branch's output also norms the next one's input."""
    ops, place = branches[0].scope.ops, branches[0].scope.place
    normed = ops.rms_norm(x, branches[0].norm)
    for branch, following in pairwise([*branches, branches[0]]):
        place.sum(y := ops.project(branch.inner(batch, normed, None), None, branch.out))
        normed = ops.norm_add(y, branch.after, x, following.norm)


class SelfAttention(Branch):
    def __init__(self, scope: Scope, layer: str, index: int) -> None:
        config, weights, name = scope.config, scope.weights, f"{layer}.self_attn"
        self.scope, self.slot = scope, scope.attends(config.windows[index])
        local, size = scope.local_rope, config.heads.size
        self.rope = local if local is not None and config.kinds[index] == SLIDING else scope.rope
        own = scope.place.head_spans(config.heads)
        q, kv = (span.times(size) for span in own)
        qkv: Parts = [(f"{name}.{n}_proj", s) for n, s in zip("qkv", (q, kv, kv), strict=True)]
        if config.stacked:
            qkv = stacked(f"{name}.qkv_proj", qkv)
        self.gate = None
        if config.gated_attention:
            firsts = range(2 * q.start, 2 * q.stop, size)
            rows = [(f"{name}.q_proj", Span(2 * q.whole, at, at + size)) for at in firsts]
            self.gate = weights.linear(rows[1::2], scope.hidden, config.qkv_bias)
            qkv = [*rows[::2], *qkv[1:]]

        self.norm = scope.norm(f"{layer}.input_layernorm")
        self.qkv = weights.linear(qkv, scope.hidden, config.qkv_bias)
        self.head_norms = (
            HeadNorms(*(scope.norm(f"{name}.{n}_norm", size) for n in "qk"))
            if config.head_norms
            else None
        )
        sinks = weights.tensor([(f"{name}.sinks", own[0])]) if config.sinks else None
        self.softmax = Softmax(config.query_scale, config.cap, sinks)
        self.out = weights.linear([(f"{name}.o_proj", scope.hidden)], q, config.out_bias)
        if config.sandwich:
            self.after = scope.norm(f"{layer}.post_attention_layernorm")

    def inner(self, batch: ForwardBatch, x: Tensor, norm: Norm | None) -> Tensor:
        inputs, cache, attend = batch.layers[self.slot]
        queries = self.scope.ops.project_qkv(
            x, norm, self.qkv, self.head_norms, self.rope, inputs, cache
        )
        y = attend(queries, self.softmax)
        if self.gate:
            y *= self.scope.ops.project(x, norm, self.gate).sigmoid_()
        return y


class FeedForward(Branch):
    def __init__(self, scope: Scope, layer: str, index: int) -> None:
        config, weights, name = scope.config, scope.weights, f"{layer}.mlp"
        self.scope, inner = scope, scope.place.share(config.mlp, weights.unit)
        gate_up: Parts = [(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)]
        if config.stacked:
            gate_up = stacked(f"{name}.gate_up_proj", gate_up)

        before = "pre_feedforward" if config.sandwich else "post_attention"
        self.norm = scope.norm(f"{layer}.{before}_layernorm")
        self.gate_up = weights.linear(gate_up, scope.hidden, config.mlp_bias)
        self.out = weights.linear([(f"{name}.down_proj", scope.hidden)], inner, config.mlp_bias)
        if config.sandwich:
            self.after = scope.norm(f"{layer}.post_feedforward_layernorm")

    def inner(self, batch: ForwardBatch, x: Tensor, norm: Norm | None) -> Tensor:
        return self.scope.ops.project_gated(x, norm, self.gate_up, self.scope.config.gate)


def stacked(name: str, parts: Parts) -> Parts:
    """The same parts, where the checkpoint holds them all in one matrix."""
    wholes = [span.whole for _, span in parts]
    return [(name, s.within(sum(wholes), sum(wholes[:at]))) for at, (_, s) in enumerate(parts)]
