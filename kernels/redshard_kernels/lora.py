"""Low-rank adapters beside a product: how they are stored, and their arithmetic in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from redshard_kernels.attention.base import Ints
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import Gate

RANK_BLOCK = 16
HEADER = 2
BOOST = 256
"""`Bank.b` is stored this much too large. Trained values are small, and gfx90a's matrix units
would flush many of them to zero in float16."""


class Bank(NamedTuple):
    """Every slot's adapter for one product, whose weight stacks modules of `sizes` outputs."""

    a: Tensor
    """(slots, modules, rank, inputs)"""
    b: Tensor
    """(slots, rank, outputs), with the adapter's scale in it."""
    sizes: tuple[int, ...]


class Cut(NamedTuple):
    """How a step of up to `tokens` is divided among programs, for 16-bit values."""

    tokens: int
    height: int
    """Tokens in a tile."""
    share: int
    """About how many inputs each program of the first product takes."""
    depth: int
    stages: int
    columns: int
    """Outputs for each program of the second."""
    warps: int


CUTS = (
    Cut(tokens=96, height=16, share=512, depth=256, stages=3, columns=256, warps=4),
    Cut(tokens=1024, height=16, share=1024, depth=128, stages=5, columns=256, warps=4),
    Cut(tokens=2**31, height=32, share=4096, depth=128, stages=3, columns=256, warps=4),
)
"""Measured on Hopper. They also fit 64 KiB of LDS."""


def cut_for(tokens: int) -> Cut:
    return next(cut for cut in CUTS if tokens <= cut.tokens)


def tile_table(slots: Ints, ranks: Sequence[int]) -> Ints:
    """Sorts a step's tokens into tiles of one slot, given each token's slot or -1 for none.

    A row is the slot, its adapter's rank, and the tokens, filled up with -1. Without an adapter the
    rank is 0, and in an unused row it is -1. The shape does not depend on who has which slot.
    """
    height, groups = cut_for(len(slots)).height, min(len(slots), len(ranks) + 1)
    table = np.full((groups + (len(slots) - groups) // height, HEADER + height), -1, np.int32)
    counts = np.bincount(slots + 1, minlength=len(ranks) + 1)
    tiles = -(-counts // height)
    gaps = tiles * height - counts
    places = np.arange(len(slots)) + (gaps.cumsum() - gaps).repeat(counts)
    table[places // height, HEADER + places % height] = slots.argsort(kind="stable")
    headers = np.array([(0, 0), *enumerate(ranks)]).repeat(tiles, axis=0)
    table[: len(headers), :HEADER] = headers
    return table


@dataclass(frozen=True)
class Tiles:
    table: Tensor
    """A `tile_table` on the device."""

    @cached_property
    def groups(self) -> list[tuple[int, int, Tensor]]:
        """The slot, rank and tokens of each adapter in use."""
        headers, tokens = self.table[:, :HEADER], self.table[:, HEADER:].long()
        return [
            (slot, rank, tokens[(headers == header).all(1, keepdim=True) & (tokens >= 0)])
            for header in headers[headers[:, 1] > 0].unique(dim=0)
            for slot, rank in [header.tolist()]
        ]


class TorchLora:
    def __init__(self, ops: TorchOps) -> None:
        self.ops = ops

    def add(self, x: Tensor, bank: Bank, tiles: Tiles, total: Tensor) -> None:
        """Adds to `total` what each token's adapter makes of `x`."""
        for slot, rank, tokens in tiles.groups:
            own, sums = x[tokens], total[tokens]
            modules = zip(
                bank.a[slot, :, :rank],
                bank.b[slot, :rank].split(bank.sizes, dim=1),
                sums.split(bank.sizes, dim=1),
                strict=True,
            )
            for a, b, out in modules:
                out.addmm_(own @ a.T, b, alpha=1 / BOOST)
            total[tokens] = sums

    def gated(self, x: Tensor, bank: Bank, tiles: Tiles, total: Tensor, gate: Gate) -> Tensor:
        """The gated activation of that sum. It may overwrite `total`."""
        self.add(x, bank, tiles, total)
        return self.ops.gated_activation(total, gate)
