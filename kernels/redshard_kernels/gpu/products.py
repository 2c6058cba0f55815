"""Chooses and launches the kernel for a product. What is left goes to the vendor's library."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.gpu import expand, skinny
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.linear import Linear, TorchProducts
from redshard_kernels.packed import LISTED, RUN, Packed
from redshard_kernels.quantised import Quantised
from redshard_kernels.tuning import Product, Tuning
from redshard_kernels.types import Norm

_ABSENT = dict.fromkeys(["exceptions", "lists", "rope", "positions", "slots", "keys", "values"])
_ABSENT |= dict.fromkeys(["KV_HEADS", "SIZE", "PAGE"], 0)
_SEGMENT_BYTES = 16 << 10
_WHOLE_ROW = 1 << 24
_SPLIT_TILES = 4096
"""A product with more tiles than this keeps any device busy without being split."""


def operands(weight: Tensor | Quantised | Packed) -> dict[str, Any]:
    """A matrix, as the arguments of `row_sums`."""
    if isinstance(weight, Tensor):
        held = {"weight": weight, "scales": None, "zeros": None, "CODE": "dense", "GROUP": 0}
    elif isinstance(weight, Packed):
        held = {"weight": weight.words, "scales": weight.scales, "zeros": None, "GROUP": 0}
        lists = weight.exceptions.shape[1] // LISTED
        held |= {"CODE": "packed", "exceptions": weight.exceptions, "lists": lists}
    else:
        held = {"weight": weight.words, "scales": weight.scales, "zeros": weight.zeros}
        held |= {"CODE": weight.scheme.code, "GROUP": weight.scheme.group or _WHOLE_ROW}
    return held | {"K": weight.shape[1]}


def blocks(how: Product, x: Tensor, weight: Tensor | Quantised | Packed) -> dict[str, int]:
    """The BLOCK_K and SLICES of `row_sums` that are nearest to `how` and suit this matrix."""
    depth = min(how.depth * 2 // x.itemsize, next_power_of_2(weight.shape[1]))
    if isinstance(weight, Tensor):
        return {"BLOCK_K": max(16, depth), "SLICES": 1}
    if isinstance(weight, Packed):
        return {"BLOCK_K": max(RUN, depth), "SLICES": how.slices}
    if how.slices == 1:
        return {"BLOCK_K": max(64, depth), "SLICES": 1}
    group = weight.scheme.group or _WHOLE_ROW  # no slice may span two groups
    depth = max(64, 16 * how.slices, min(depth, 2 * how.slices * group))
    return {"BLOCK_K": depth, "SLICES": max(how.slices, depth // group)}


class TritonProducts(TorchProducts):
    piece_weights = 1 << 26

    def __init__(self, tuning: Tuning, launch: Launcher) -> None:
        self.tuning, self.launch = tuning, launch
        self.copies: dict[object, Packed] = {}
        """By dense weight."""
        self._arrivals: Tensor | None = None

    def choose(self, tokens: int, linear: Linear) -> Product | None:
        """How `fused` should run this product, or None if it should not."""
        shape, product = linear.shape, self.tuning.product
        packed = linear.weight in self.copies and product(tokens, shape.packed)
        return packed or product(tokens, shape)

    def fused(
        self, how: Product, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, **then: Any
    ) -> None:
        """`then` is THEN and its operands, as `skinny_product` takes them."""
        weight = self.copies[linear.weight] if how.packed else linear.weight
        if isinstance(weight, Quantised) and weight.order is not None:
            x, norm = self.reorder(x, norm, weight.order), None
        across, down = cdiv(linear.outputs, how.rows), cdiv(len(x), how.tokens)
        splits = 1 if how.tokens == 1 or across * down > _SPLIT_TILES else how.splits
        parts = arrivals = None
        if splits > 1:
            if self._arrivals is None:
                self._arrivals = x.new_zeros(_SPLIT_TILES, dtype=torch.int32)
            parts = x.new_empty(across * down * splits, how.rows * how.tokens, dtype=torch.float32)
            arrivals = self._arrivals
        self.launch(
            skinny.skinny_product, (across, down, splits), x, linear.bias, *(norm or (None, 0.0)),
            out, len(x), parts, arrivals, N=linear.outputs, BLOCK_M=how.tokens, BLOCK_N=how.rows,
            SPLITS=splits, REPEATS=down > 1, **blocks(how, x, weight),
            **_ABSENT | operands(weight) | then, num_warps=how.warps, num_stages=how.stages,
        )  # fmt: skip

    def expand(self, weight: Quantised, like: Tensor) -> Tensor:
        out, rows, depth = like.new_empty(weight.shape), 8, 512
        self.launch(
            expand.expand_weights, (cdiv(weight.columns, depth), cdiv(len(out), rows)), out=out,
            count=len(out), **operands(weight), BLOCK_N=rows, BLOCK_K=depth,
        )  # fmt: skip
        return out

    def reorder(self, x: Tensor, norm: Norm | None, order: Tensor) -> Tensor:
        out, width = x.new_empty(len(x), len(order)), x.shape[1]
        segment = min(next_power_of_2(width), _SEGMENT_BYTES // x.itemsize)
        block = min(segment, 1024 if len(x) <= 16 else 4096)
        self.launch(
            expand.reorder_inputs, (len(x), cdiv(len(order), block)), x, order,
            *(norm or (None, 0.0)), out, WIDTH=width, K=len(order), SEGMENT=segment, BLOCK_K=block,
            num_warps=8,
        )  # fmt: skip
        return out
