"""MXFP4, as gpt-oss stores its experts: 32 E2M1 codes to a block, and a power of two for each."""

import torch
from torch import Tensor

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import Block, Coded, Format, count, unpack
from redshard_server.models.formats.stored import Stored, upload

MXFP4 = Scheme("fp4", 32, torch.uint8)


class Mxfp4(Format):
    schemes = (MXFP4,)

    def experts(
        self, stored: Stored, name: str, shape: tuple[int, int, int], picks: list[tuple[int, slice]]
    ) -> list[Coded] | None:
        if not stored.holds(f"{name}_blocks", True):
            return None
        grid = (*shape[:2], count(shape[2], MXFP4.group))
        pairs = stored.claim(f"{name}_blocks", (*grid, 16), [torch.uint8]).flatten(2)
        scales = stored.claim(f"{name}_scales", grid, [torch.uint8])
        return [read_pairs(pairs[pick], scales[pick]) for pick in picks]


def read_pairs(pairs: Tensor, scales: Tensor) -> Coded:
    """From rows of bytes that hold two codes each, the first in the low half."""

    def read(rows: slice, columns: slice, device: torch.device) -> Block:
        return Block(unpack(pairs, 4, rows, columns, device), upload(scales[rows], device))

    return Coded(MXFP4, read)
