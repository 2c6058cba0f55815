"""The Gated DeltaNet, which takes the place of attention in most of Qwen3.5's layers."""

import torch
from torch import Tensor

from redshard_kernels.delta.types import DeltaWeights
from redshard_server.models.base import ForwardBatch
from redshard_server.models.layers import Part, Scope, stacked
from redshard_server.models.place import Span


class DeltaNet(Part):
    def __init__(self, scope: Scope, layer: str, index: int) -> None:
        weights, whole, name = scope.weights, scope.config.delta, f"{layer}.linear_attn"
        assert whole
        key_heads = scope.place.share(whole.key_heads)
        heads = key_heads.times(whole.value_heads // whole.key_heads)
        keys, values = key_heads.times(whole.key_size), heads.times(whole.value_size)
        shape = whole._replace(key_heads=key_heads.size, value_heads=heads.size)
        self.scope, self.floats = scope, scope.remembers(shape.floats)

        channels = [("", keys), ("", keys), ("", values)]
        mixed = [*stacked(f"{name}.in_proj_qkv", channels), (f"{name}.in_proj_z", values)]
        self.norm = scope.norm(f"{layer}.input_layernorm")
        self.mixed = weights.linear(mixed, scope.hidden)
        self.controls = weights.linear([(f"{name}.in_proj_{n}", heads) for n in "ba"], scope.hidden)
        taps = stacked(f"{name}.conv1d.weight", channels)
        self.weights = DeltaWeights(
            shape,
            weights.tensor(taps, Span.all(1), Span.all(shape.taps)),
            weights.tensor([(f"{name}.A_log", heads)], dtype=torch.float32),
            weights.tensor([(f"{name}.dt_bias", heads)], dtype=torch.float32),
            weights.norm(f"{name}.norm", shape.value_size, scope.config.eps),
        )
        self.out = weights.linear([(f"{name}.out_proj", scope.hidden)], values)

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        ops, step = self.scope.ops, batch.recurrence
        assert step
        normed = ops.rms_norm(x, self.norm)
        mixed, controls = (ops.project(normed, None, part) for part in (self.mixed, self.controls))
        step = step._replace(states=step.states[:, self.floats])
        self.scope.add(ops.delta_net(mixed, controls, self.weights, step), self.out, x)
