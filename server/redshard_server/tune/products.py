"""Contests between our product kernel's configurations, and the vendor's library."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.check import worst_error
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.packed import RUN
from redshard_kernels.tuning import Product, Tuning
from redshard_kernels.twins import TorchOps
from redshard_server.tune.calls import Matrices, repeat
from redshard_server.tune.rig import Rig
from redshard_server.tune.search import doubled, restaged
from redshard_server.tune.store import Key

_MANY_TOKENS = 2048
_FREE_TOKENS = (64, 1024)
"""The least and the most."""


def product_key(dtype: torch.dtype, matrices: Matrices, rung: int) -> Key:
    return ("product", str(dtype), *matrices.shape, rung)


class ProductContest:
    """A candidate is a `Product`, or None for the vendor's library or the dense weights."""

    def __init__(
        self, rig: Rig, tuning: Tuning, matrices: Matrices, rung: int, step_bytes: int
    ) -> None:
        self.rig, self.tuning, self.matrices, self.rung = rig, tuning, matrices, rung
        self.key = product_key(rig.dtype, matrices, rung)
        self.worth = matrices.nbytes / step_bytes
        self._deepest = max(32, 1 << (matrices.shape.inputs - 1).bit_length())
        if in_use := matrices.in_use(tuning, rung):
            in_use = in_use._replace(least=0, least_inputs=0, even=False, repeats=1)
            in_use = in_use._replace(depth=min(in_use.depth, self._deepest))
        self.starts = [in_use, *[None] * (not matrices.routed), *self._guesses()]
        if matrices.copies:  # which have to be shown to be faster
            self.starts.insert(0, None)

    def neighbours(self, product: Product | None) -> list[Product]:
        if product is None:
            return []
        if product.packed:
            near = _packed_neighbours(product)
        elif _is_plain_sum(product):
            depths = (32, min(4096, self._deepest))
            near = doubled(product, rows=(2, 32), warps=(1, 16), depth=depths)
        else:
            depths, lowest = (32, min(1024, self._deepest)), max(16, min(self.rung // 2, 64))
            near = doubled(product, rows=(16, 256), depth=depths, tokens=(lowest, self.rung))
            near += [  # a tile of the same size, in another form
                other._replace(depth=depth)
                for other in doubled(product, rows=(16, 256))
                if depths[0] <= (depth := product.depth * product.rows // other.rows) <= depths[1]
            ]
            near += restaged(product, most=6)
            near += [_sliced(other, product.slices > 1) for other in doubled(product, warps=(1, 8))]
            if product.tokens > 1 and not self.matrices.routed:
                near += doubled(product, splits=(1, 8))
        if not isinstance(self.matrices.first.weight, Tensor):
            tile = product._replace(rows=max(16, product.rows), depth=min(1024, product.depth))
            near.append(_sliced(tile, product.slices == 1))
        return [other for other in near if self._fits(other)]

    def launch(self, product: Product | None) -> None:
        with (ops := self._ops(product)).launch.compile_only():
            repeat(ops, self.matrices.calls[:1], self._scratch)

    def measure(self, product: Product | None) -> float:
        ops, (operands, expected) = self._ops(product), self._truth
        actual = self._outcome(ops, operands)
        error = worst_error(actual, expected)
        for tensor in actual:  # or the next candidate could be handed these answers as its memory
            tensor.fill_(math.nan)
        if error > 2 * TOLERANCE[self.rig.dtype]:  # both sides round
            return math.inf
        return self.rig.timer(partial(repeat, ops, self.matrices.timed, self._scratch))

    @cached_property
    def _scratch(self) -> dict[str, Any]:
        return self.matrices.operands(self.rung)

    @cached_property
    def _truth(self) -> tuple[dict[str, Any], list[Tensor]]:
        operands = self.matrices.operands(self.rung)
        return operands, self._outcome(TorchOps(), operands)

    def _outcome(self, ops: TorchOps, operands: dict[str, Any]) -> list[Tensor]:
        """The result and the operands, as some are written in place."""
        operands = tree_map_only(Tensor, torch.clone, operands)
        leaves = tree_leaves([repeat(ops, self.matrices.calls[:1], operands), operands])
        return [leaf for leaf in leaves if leaf is not None and leaf.is_floating_point()]

    def _ops(self, product: Product | None) -> TritonOps:
        measured = {**self.tuning.measured, (self.matrices.shape, self.rung): product}
        ops = TritonOps(replace(self.tuning, measured=measured), Launcher())
        ops.products.copies = self.matrices.copies
        return ops

    def _guesses(self) -> Iterator[Product]:
        """Tiles that give most processors one program or two, as deep as they can be."""
        if self.matrices.copies:
            lone = Product(1, 0, rows=4, depth=2048, warps=2, stages=1, packed=True)
            tile = Product(max(16, self.rung), 0, 16, 2 * RUN, 2, 2, slices=2, packed=True)
            yield lone if self.rung == 1 else tile
            return
        if self.rung == 1:
            yield Product(1, 0, rows=4, depth=min(2048, self._deepest), warps=4, stages=1)
            return
        height, stages = min(self.rung, 128), 2 if torch.version.hip else 4  # AMD advises two
        share = self.matrices.first.outputs / (0.7 * self.rig.processors)
        most = max((rows for rows in (32, 64, 128) if rows <= share), default=16)
        depths = [depth for depth in (256, 128, 64, 32) if depth <= self._deepest]
        for rows in (most, max(16, most // 2)):
            tiles = (Product(height, 0, rows, depth, 4, stages) for depth in depths)
            yield from [tile for tile in tiles if self._fits(tile)][:1]

    def _fits(self, product: Product) -> bool:
        """A cheap estimate that saves compiling. The driver has the last word."""
        linear = self.matrices.first
        row_bytes = min(2, linear.nbytes * 8 // (linear.outputs * linear.shape.inputs) / 8)
        row_bytes = 1.5 if product.packed else row_bytes
        if _is_plain_sum(product):  # its sums are in registers
            return product.rows * product.depth * row_bytes <= 8192 * product.warps
        tile_bytes = (product.rows * row_bytes + product.tokens * 2) * product.depth
        return tile_bytes * max(1, product.stages - 1) <= self.rig.shared_bytes


def _is_plain_sum(product: Product) -> bool:
    """It makes no use of the matrix units."""
    return product.tokens == product.slices == 1


def _packed_neighbours(product: Product) -> list[Product]:
    """A tile's depth follows from its slices, and a lone token's is best in step with the warps."""
    warps = doubled(product, warps=(1, 8))
    if product.tokens == 1:
        near = [each._replace(depth=product.depth * each.warps // product.warps) for each in warps]
        return near + doubled(product, rows=(2, 16), depth=(RUN, 4096))
    near = doubled(product, rows=(16, 128), splits=(1, 4)) + restaged(product, most=5)
    near += [_sliced(each, product.slices > 1) for each in warps]
    near.append(_sliced(product, product.slices == 1))
    return [each._replace(depth=RUN * each.slices) for each in near]


def _sliced(product: Product, sliced: bool) -> Product:
    return product._replace(slices=product.warps if sliced else 1)


def free_tokens(rig: Rig, tuning: Tuning, layers: list[Matrices]) -> int:
    """How many tokens' arithmetic takes as long as reading the weights, as a power of two."""
    if not (layers := [matrices for matrices in layers if not matrices.routed]):
        return tuning.free_tokens
    ops = TritonOps(tuning, Launcher())

    def seconds(tokens: int) -> float:
        return sum(
            rig.timer(partial(repeat, ops, calls, matrices.operands(tokens)))
            * (len(matrices.calls) / len(calls))
            for matrices in layers
            for calls in [matrices.timed]
        )

    free = 2 ** round(math.log2(seconds(1) / seconds(_MANY_TOKENS) * _MANY_TOKENS))
    return int(min(max(free, _FREE_TOKENS[0]), _FREE_TOKENS[1]))
