"""Products as a model has run them, to be repeated alone and at any size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from redshard_kernels.experts import Mixture
from redshard_kernels.gpu.experts import expert_load, expert_shape, expert_tile
from redshard_kernels.linear import Linear
from redshard_kernels.packed import Packed
from redshard_kernels.tuning import Product, Shape, Tuning
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import PAGE_SIZE, Inputs, LayerCache, Norm

_TIMED_BYTES = 1 << 30
_TIMED_CALLS = 16
_TIMED_MIXTURES = 4


class Call(NamedTuple):
    run: Callable[..., Any]
    """Takes the ops, and then the arguments by name."""
    arguments: dict[str, Any]
    linear: Linear


def repeat(ops: TorchOps, calls: list[Call], operands: dict[str, Any]) -> Any:
    """Returns the last result."""
    for call in calls:
        result = call.run(ops, **call.arguments | operands)
    return result


@dataclass(frozen=True)
class Matrices:
    """A step's products of one shape."""

    calls: list[Call]
    most_tokens: int
    copies: dict[object, Packed] = field(default_factory=dict)
    """As in `TritonProducts`, if it is the packed copies that are multiplied."""
    routed: ClassVar = False

    @property
    def first(self) -> Linear:
        return self.calls[0].linear

    @property
    def shape(self) -> Shape:
        return self.first.shape.packed if self.copies else self.first.shape

    @property
    def nbytes(self) -> int:
        return sum(call.linear.nbytes for call in self.calls)

    @property
    def timed(self) -> list[Call]:
        """Each has weights of its own, so none finds them in a cache."""
        alike = [call for call in self.calls if call.run == self.calls[0].run]
        return alike[: min(_TIMED_CALLS, -(-_TIMED_BYTES // self.first.nbytes))]

    @property
    def rungs(self) -> list[int]:
        return _rungs(self.shape, self.most_tokens)

    def in_use(self, tuning: Tuning, rung: int) -> Product | None:
        return tuning.product(rung, self.shape)

    def operands(self, tokens: int) -> dict[str, Any]:
        """New and random, in place of the recorded ones that belong to a token."""
        recorded, operands = self.calls[0].arguments, dict[str, Any]()
        for name, value in recorded.items():
            if isinstance(value, Tensor) and len(value) == 1:
                operands[name] = value.new_empty(tokens, *value.shape[1:]).normal_()
            elif isinstance(value, Inputs):
                slots = torch.arange(tokens).to(value.slots)
                operands[name] = Inputs(slots, (slots + 1) % len(recorded["rope"]), slots)
            elif isinstance(value, LayerCache):
                shape = (-(-tokens // PAGE_SIZE), *value.keys.shape[1:])
                operands[name] = LayerCache(*(half.new_zeros(shape) for half in value[:2]))
        return operands


class Experts(Matrices):
    """One of the two products of a step's mixtures. A rung counts the tokens of one expert."""

    routed: ClassVar = True

    @property
    def mixture(self) -> Mixture:
        mixture: Mixture = self.calls[0].arguments["mixture"]
        return mixture

    @property
    def shape(self) -> Shape:
        return expert_shape(self.first, self.mixture.total)

    @property
    def timed(self) -> list[Call]:
        return self.calls[:_TIMED_MIXTURES]

    @property
    def rungs(self) -> list[int]:
        return _rungs(self.shape, self._load(self.most_tokens))

    def in_use(self, tuning: Tuning, rung: int) -> Product:
        rows = self.shape.outputs * self.mixture.chosen
        return expert_tile(tuning, self.first, self.mixture.total, rung, rows)

    def operands(self, tokens: int) -> dict[str, Any]:
        """The logits are in `x` itself, and so far apart that the twin chooses alike."""
        x, (total, chosen) = self.calls[0].arguments["x"], (self.mixture.total, self.mixture.chosen)
        count = max(n for n in range(1, self.most_tokens + 1) if self._load(n) <= tokens)
        x = x.new_empty(count, x.shape[1]).normal_()
        x[:, :total] = (torch.rand_like(x[:, :total].float()).argsort() - total + chosen).clamp(-1)
        operands = {"x": x, "router": torch.eye(total, x.shape[1]).to(x)}
        if self.calls[0].run is add_experts:
            inputs = self.mixture.gate_up.outputs // (2 * total)
            operands["gated"] = x.new_empty(count * chosen, inputs).normal_()
        return operands

    def _load(self, tokens: int) -> int:
        return expert_load(tokens, self.mixture.chosen, self.mixture.total)


def gate_experts(ops: TorchOps, x: Tensor, router: Tensor, mixture: Mixture) -> Tensor:
    norm = Norm(x.new_ones(x.shape[1]), 1e-6)
    return ops.experts.gated(x, norm, mixture._replace(router=Linear(router)))[0]


def add_experts(
    ops: TorchOps, x: Tensor, router: Tensor, gated: Tensor, mixture: Mixture
) -> Tensor:
    routes = ops.experts.route(x[:, : len(router)].contiguous(), mixture)
    ops.experts.add(gated, routes, mixture, total := torch.zeros_like(x))
    return total


def _rungs(shape: Shape, most: int) -> list[int]:
    return [rung for below, rung in pairwise((0, *shape.rungs)) if below < most]
