"""Finds a model's products by watching a step, so that no model need list them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from redshard_kernels.linear import Linear
from redshard_kernels.tuning import Shape
from redshard_kernels.twins import TorchOps
from redshard_server.tune.calls import Call, Experts, Matrices, add_experts, gate_experts


def record(ops: TorchOps, step: Callable[[], object], most_tokens: int) -> list[Matrices]:
    """`step` has one token."""
    found: dict[Shape, Matrices] = {}
    seen: set[int] = set()

    def add(kind: type[Matrices], call: Call) -> None:
        # Of a fused form and the plainer one that it is built from, this keeps the first.
        if id(call.linear.weight) not in seen:
            seen.add(id(call.linear.weight))
            shape = kind([call], most_tokens).shape
            found.setdefault(shape, kind([], most_tokens)).calls.append(call)

    def product(run: Callable[..., Any], arguments: dict[str, Any]) -> None:
        for value in arguments.values():
            if isinstance(value, Linear):
                add(Matrices, Call(run, arguments, value))

    def experts(arguments: dict[str, Any]) -> None:
        own = {name: arguments[name] for name in ("x", "mixture")}
        add(Experts, Call(gate_experts, own, own["mixture"].gate_up))
        add(Experts, Call(add_experts, own, own["mixture"].down))

    with ExitStack() as stack:
        for name in dir(ops):
            if name.startswith("project"):
                stack.enter_context(_watching(ops, name, partial(product, partial(_call, name))))
        stack.enter_context(_watching(ops.experts, "gated", experts))
        step()
    return list(found.values())


def _call(name: str, ops: TorchOps, **arguments: Any) -> Any:
    return getattr(ops, name)(**arguments)


@contextmanager
def _watching(owner: object, name: str, tell: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    method = getattr(owner, name)

    def watched(*args: Any, **keywords: Any) -> Any:
        tell(inspect.signature(method).bind(*args, **keywords).arguments)
        return method(*args, **keywords)

    setattr(owner, name, watched)
    try:
        yield
    finally:
        delattr(owner, name)
