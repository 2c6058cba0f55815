"""The decoder of Llama, which every native family varies: an embedding, layers, and a head."""

from typing import cast

import torch
from torch import Tensor

from redshard_kernels.linear import Linear
from redshard_kernels.twins import TorchOps
from redshard_router.settings import StartupError
from redshard_server.models.base import ForwardBatch
from redshard_server.models.config import ModelConfig
from redshard_server.models.config_file import LINEAR
from redshard_server.models.delta_net import DeltaNet
from redshard_server.models.experts import feed_forward
from redshard_server.models.layers import Branch, Scope, SelfAttention, forward_sandwiched
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights

_NAMINGS = {
    "model.language_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}
"""Where multimodal checkpoints keep the decoder, and the head that goes with it."""


class Llama:
    capturable = True

    def __init__(self, config: ModelConfig, weights: Weights, ops: TorchOps, place: Place) -> None:
        if config.overflows_float16 and weights.dtype == torch.float16:
            raise StartupError("this model's activations overflow float16; use --dtype bfloat16")
        self.config, self.weights, self.ops, self.place = config, weights, ops, place
        self.dtype, self.device = weights.dtype, weights.device
        self.heads, self.vocabulary = place.heads(config.heads), place.share(config.vocab)
        self.scope = scope = Scope(config, weights, ops, place)
        found = (pair for pair in _NAMINGS.items() if weights.has(f"{pair[0]}.norm.weight"))
        body, head = next(found, ("model", "lm_head"))
        weights.ignore(*(f"{outer}{name}." for name in config.unused for outer in ("", "model.")))
        recurrent = {index for index, kind in enumerate(config.kinds) if kind == LINEAR}
        self.parts = [
            part(scope, f"{body}.layers.{index}", index)
            for index in place.layers(len(config.windows))
            for part in (DeltaNet if index in recurrent else SelfAttention, feed_forward)
        ]
        self.windows, self.state_floats = tuple(scope.windows), scope.state_floats

        table, head = f"{body}.embed_tokens.weight", f"{head}.weight"
        if config.tied and table not in weights.stored and head in weights.stored:
            table, head = head, table
        tied = config.tied and weights.redundant(head, table)
        if place.first or (place.last and tied):
            self.embedding = weights.tensor([(table, self.vocabulary)], scope.hidden)
        if place.last:
            self.norm = scope.norm(f"{body}.norm")
            rows = [(head.removesuffix(".weight"), self.vocabulary)]
            self.head = Linear(self.embedding) if tied else weights.linear(rows, scope.hidden)
        # Rounded to the dtype, as it was in training.
        self._embedding_scale = float(torch.tensor(config.hidden**0.5, dtype=self.dtype))

    @property
    def weight_bytes(self) -> int:
        return self.weights.nbytes

    @property
    def step_bytes(self) -> int:
        head = self.head.nbytes if self.place.last else 0
        return head + sum(part.step_bytes for part in self.parts)

    def fill(self) -> None:
        self.scope.fill()

    def arrange(self) -> None:
        if self.place.last:
            self.head = self.ops.products.arrange(self.head)
        for part in self.parts:
            part.arrange(self.ops)

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        if self.place.first:
            self._embed(batch.tokens, x)
            if self.config.scaled_embedding:
                x *= self._embedding_scale
        if self.config.sandwich:
            forward_sandwiched(cast(list[Branch], self.parts), batch, x)
        else:
            for part in self.parts:
                part.forward(batch, x)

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
