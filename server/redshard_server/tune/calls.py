"""Records the products that a model runs, so that they can be repeated alone and at any size."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redshard_kernels.linear import Linear
from redshard_kernels.tuning import Shape
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import PAGE_SIZE, Inputs, LayerCache

_TIMED_BYTES = 1 << 30
_TIMED_CALLS = 16


class Call(NamedTuple):
    method: str
    arguments: dict[str, Any]
    linear: Linear


class Matrices(NamedTuple):
    """A step's products of one shape."""

    calls: list[Call]
    most_tokens: int

    @property
    def shape(self) -> Shape:
        return self.calls[0].linear.shape

    @property
    def nbytes(self) -> int:
        return sum(call.linear.nbytes for call in self.calls)

    @property
    def timed(self) -> list[Call]:
        """Each has weights of its own, so none finds them in a cache."""
        first = self.calls[0]
        alike = [call for call in self.calls if call.method == first.method]
        return alike[: min(_TIMED_CALLS, -(-_TIMED_BYTES // first.linear.nbytes))]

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
                operands[name] = LayerCache(*(half.new_zeros(shape) for half in value))
        return operands


def repeat(ops: TorchOps, calls: list[Call], operands: dict[str, Any]) -> Any:
    """Returns the last result."""
    for call in calls:
        result = getattr(ops, call.method)(**call.arguments | operands)
    return result


def record(ops: TorchOps, step: Callable[[], object], most_tokens: int) -> list[Matrices]:
    """`step` has one token."""
    shapes: dict[Shape, dict[int, Call]] = {}
    inside = False

    def note(name: str, method: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        nonlocal inside
        arguments = inspect.signature(method).bind(*args, **keywords).arguments
        linears = [value for value in arguments.values() if isinstance(value, Linear)]
        if inside or not linears:  # a fused form may be built from a plainer one
            return method(*args, **keywords)
        calls = shapes.setdefault(linears[0].shape, {})
        calls.setdefault(id(linears[0].weight), Call(name, arguments, linears[0]))
        inside = True
        result = method(*args, **keywords)
        inside = False
        return result

    names = [name for name in dir(ops) if name.startswith("project")]
    for name in names:
        setattr(ops, name, partial(note, name, getattr(ops, name)))
    try:
        step()
    finally:
        for name in names:
            delattr(ops, name)
    return [Matrices([*calls.values()], most_tokens) for calls in shapes.values()]
