"""`TorchExperts` through Triton. Shapes depend on the count of tokens alone, so graphs can hold it.

A lone token takes five launches: router, choice, gate and up, down, and the sum. More tokens
are first grouped by expert, so that an expert's weights are read once for all of its visits.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.experts import Mixture, Routes, TorchExperts, own_orders
from redshard_kernels.gpu import expert_products, routing
from redshard_kernels.gpu.products import blocks, operands
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised
from redshard_kernels.tuning import RUNGS, Product, Shape, Tuning
from redshard_kernels.types import Gate, Norm

if TYPE_CHECKING:
    from redshard_kernels.gpu.ops import TritonOps


def expert_load(tokens: int, chosen: int, count: int) -> int:
    """Half as many again as an expert's mean, since a second tile would read the weights again."""
    return min(tokens, 2 + 3 * tokens * chosen // (2 * count))


def expert_shape(stacked: Linear, count: int) -> Shape:
    layout, outputs, inputs = stacked.shape
    return Shape(f"{layout} experts", outputs // count, inputs)


def expert_tile(tuning: Tuning, stacked: Linear, count: int, load: int, rows: int) -> Product:
    rung = next((rung for rung in RUNGS if load <= rung), RUNGS[-1])
    table = tuning.experts if isinstance(stacked.weight, Tensor) else tuning.quantised_experts
    listed = next((how for how in table if load <= how.tokens and how.least <= rows), table[-1])
    return tuning.measured.get((expert_shape(stacked, count), rung)) or listed


class TritonExperts(TorchExperts):
    ops: "TritonOps"

    def route(self, logits: Tensor, mixture: Mixture, used: Tensor | None = None) -> Routes:
        (tokens, count), chosen = logits.shape, mixture.chosen
        experts = logits.new_empty(tokens, chosen, dtype=torch.int32)
        shares = logits.new_empty(tokens, chosen, dtype=torch.float32)
        self.ops.launch(
            routing.choose_experts, (tokens,), logits, experts, shares, COUNT=count, CHOSEN=chosen,
            NORMALISED=mixture.normalised, BLOCK=next_power_of_2(count), num_warps=1,
        )  # fmt: skip
        if tokens == 1:
            return Routes(experts, shares)
        groups = experts.new_empty(count, tokens), experts.new_empty(count)
        self.ops.launch(
            routing.group_visits, (count,), experts, *groups, tokens, used, CHOSEN=chosen,
            BLOCK=1024,
        )  # fmt: skip
        return Routes(experts, shares, groups)

    def gated(
        self, x: Tensor, norm: Norm, mixture: Mixture, used: Tensor | None = None
    ) -> tuple[Tensor, Routes]:
        fused = norm if len(x) == 1 else None
        x = x if fused else self.ops.rms_norm(x, norm)
        routes = self.route(self.ops.project(x, fused, mixture.router), mixture, used)
        return self._visit(x, fused, routes, mixture.gate_up, mixture.total, mixture.gate), routes

    def add(self, gated: Tensor, routes: Routes, mixture: Mixture, residual: Tensor) -> None:
        results = self._visit(gated, None, routes, mixture.down, mixture.total, None)
        tokens, width = residual.shape
        self.ops.launch(
            routing.add_visits, (tokens, cdiv(width, 1024)), results, routes.shares, residual,
            WIDTH=width, CHOSEN=mixture.chosen, BLOCK=1024,
        )  # fmt: skip

    def _visit(
        self,
        x: Tensor,
        norm: Norm | None,
        routes: Routes,
        stacked: Linear,
        count: int,
        gate: Gate | None,
    ) -> Tensor:
        (tokens, chosen), rows = routes.experts.shape, stacked.outputs // count
        visits, (x, norm) = tokens * chosen, self._ordered(x, norm, routes, stacked)
        load = expert_load(tokens, chosen, count)
        how = expert_tile(self.ops.products.tuning, stacked, count, load, rows * chosen)
        tiles = min(visits, visits // how.tokens + count)
        out = x.new_empty(visits, rows // 2 if gate else rows)
        self.ops.launch(
            expert_products.visit_experts, (tiles * cdiv(rows, how.rows),), x,
            *(norm or (None, 0.0)), out, tokens, routes.experts, *(routes.groups or (None, None)),
            stacked.bias, N=rows, GATE=gate, COUNT=count, REPEATS=visits // len(x),
            BLOCK_COUNT=next_power_of_2(count), BLOCK_M=how.tokens, BLOCK_N=how.rows,
            **operands(stacked.weight), **blocks(how, x, stacked.weight), num_warps=how.warps,
            num_stages=how.stages,
        )  # fmt: skip
        return out

    def _ordered(
        self, x: Tensor, norm: Norm | None, routes: Routes, linear: Linear
    ) -> tuple[Tensor, Norm | None]:
        if (orders := own_orders(linear)) is not None:  # gives a row for each visit
            x = self.ops.rms_norm(x, norm) if norm else x
            # While kernels only compile, nothing has written the routes.
            columns = orders[routes.experts.clamp(0, len(orders) - 1)].view(len(x), -1)
            return x.gather(1, columns.long()).view(-1, orders.shape[1]), None
        if isinstance(linear.weight, Quantised) and linear.weight.order is not None:
            return self.ops.products.reorder(x, norm, linear.weight.order), None
        return x, norm
