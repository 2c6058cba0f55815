"""A mixture of experts, and its products in plain torch.

A visit is one token at one of its chosen experts. Visits are numbered token by token.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from redshard_kernels.linear import Linear, TorchProducts
from redshard_kernels.quantised import Quantised
from redshard_kernels.types import Gate, Norm

if TYPE_CHECKING:
    from redshard_kernels.twins import TorchOps


class Mixture(NamedTuple):
    router: Linear
    gate_up: Linear
    """Expert after expert: its gate rows, and then its up rows."""
    down: Linear
    """Expert after expert."""
    chosen: int
    normalised: bool
    """The chosen experts' shares add up to 1, rather than all experts'."""
    gate: Gate

    @property
    def total(self) -> int:
        return self.router.outputs

    @property
    def step_bytes(self) -> int:
        """What one token reads."""
        experts = self.gate_up.nbytes + self.down.nbytes
        return self.router.nbytes + experts * self.chosen // self.total


class Routes(NamedTuple):
    experts: Tensor
    """int32 (tokens, chosen), best first. They are valid and distinct whatever the token holds."""
    shares: Tensor
    """float32 (tokens, chosen)"""
    groups: tuple[Tensor, ...] = ()
    """The visits arranged by expert, in whatever form the backend likes."""


class TorchExperts:
    """Two halves, since ranks clear the residual stream between reading it and adding to it."""

    def __init__(self, ops: "TorchOps") -> None:
        self.ops = ops

    def route(self, logits: Tensor, mixture: Mixture, used: Tensor | None = None) -> Routes:
        """Of equal logits, the first wins."""
        best, experts = logits.float().sort(dim=1, descending=True, stable=True)
        shares = best[:, : mixture.chosen if mixture.normalised else None].softmax(dim=1)
        return Routes(experts[:, : mixture.chosen].int(), shares[:, : mixture.chosen])

    def gated(
        self, x: Tensor, norm: Norm, mixture: Mixture, used: Tensor | None = None
    ) -> tuple[Tensor, Routes]:
        """The gated activations of each visit.

        Tokens past the number in `used` are padding, and their results may be anything.
        """
        x = self.ops.rms_norm(x, norm)
        routes = self.route(self.ops.project(x, None, mixture.router), mixture)
        out = x.new_empty(routes.experts.numel(), mixture.gate_up.outputs // mixture.total)
        for visits, linear in _visits(routes, mixture.gate_up, mixture.total):
            out[visits] = TorchProducts().multiply(x[visits // mixture.chosen], linear)
        return self.ops.gated_activation(out, mixture.gate), routes

    def add(self, gated: Tensor, routes: Routes, mixture: Mixture, residual: Tensor) -> None:
        out = gated.new_empty(len(gated), residual.shape[1])
        for visits, linear in _visits(routes, mixture.down, mixture.total):
            out[visits] = TorchProducts().multiply(gated[visits], linear)
        residual += (out.view(*routes.shares.shape, -1) * routes.shares[..., None]).sum(dim=1)


def _visits(routes: Routes, stacked: Linear, count: int) -> Iterator[tuple[Tensor, Linear]]:
    """For each expert that has any, its visits and its rows."""
    experts, rows = routes.experts.flatten(), stacked.outputs // count
    for expert, visits in enumerate(experts.argsort().split(torch.bincount(experts).tolist())):
        if len(visits):
            own = stacked.rows(expert * rows, (expert + 1) * rows)
            if isinstance(own.weight, Quantised) and (orders := own_orders(own)) is not None:
                own = own._replace(weight=own.weight._replace(order=orders[expert]))
            yield visits, own


def own_orders(stacked: Linear) -> Tensor | None:
    """(experts, columns), where each expert takes its inputs in an order of its own."""
    order = stacked.weight.order if isinstance(stacked.weight, Quantised) else None
    return order if order is not None and order.ndim == 2 else None
