"""A bfloat16 matrix in 12 bits a weight, with nothing lost.

Nearly all of a row's exponents lie within 15 of its largest. So a code is the weight over a power
of two for its row: a bfloat16 whose four highest exponent bits are 0. The first three quarters of
a run of columns stay in their half-words, and lend those four bits to the last quarter. The rare
weight that has no such code is written as 0, and listed beside the row.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 256
LISTED = 8
"""Lists of exceptions are padded to a multiple of this."""
_SPAN = 15
_HIGHEST = 127 + _SPAN
"""A larger exponent would need a power that bfloat16 cannot hold."""
_PIECE_WEIGHTS = 1 << 25


class Packed(NamedTuple):
    columns: int
    words: Tensor
    """int32 (rows, words), with each row padded to whole runs."""
    scales: Tensor
    """float32 (rows,)"""
    exceptions: Tensor
    """int32 (rows, the most that any has): a weight's bits above its column's, or else 0."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.columns

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.exceptions.nbytes

    def unpack(self) -> Tensor:
        held = self.words.view(torch.int16).view(len(self.words), -1, 3, RUN // 4)
        low, middle, high = (held >> 11 & 15).unbind(2)
        last = low | middle << 4 | (high & 7) << 8 | high >> 3 << 15
        codes = torch.cat([held & ~0x7800, last[:, :, None]], dim=2).flatten(1)[:, : self.columns]
        weights = (codes.view(torch.bfloat16) * self.scales[:, None]).bfloat16()
        rows, places = self.exceptions.nonzero(as_tuple=True)
        listed = self.exceptions[rows, places]
        weights.view(torch.int16)[rows, listed & 0xFFFF] = (listed >> 16).short()
        return weights


def packed_bytes(rows: int, columns: int) -> int:
    """Of a matrix with the usual few exceptions."""
    return rows * (-(-columns // RUN) * RUN * 3 // 2 + 4 + 8 * LISTED)


def pack(weight: Tensor) -> Packed | None:
    """None if it would save too little. `weight` is bfloat16."""
    rows, columns = weight.shape
    if columns > 1 << 16 or packed_bytes(rows, columns) >= weight.nbytes:
        return None
    most = LISTED * -(-columns // (32 * LISTED))
    words = weight.new_empty(rows, -(-columns // RUN) * RUN * 3 // 8, dtype=torch.int32)
    scales, lists = weight.new_empty(rows, dtype=torch.float32), words.new_zeros(rows, most)
    step, longest = -(-_PIECE_WEIGHTS // columns), 1
    for start in range(0, rows, step):
        own = slice(start, start + step)
        bits = weight[own].view(torch.int16)
        words[own], scales[own], listed = _encode(bits)
        row, column = listed.nonzero(as_tuple=True)
        if len(row):
            place = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
            if (longest := max(longest, int(place.max()) + 1)) > most:
                return None
            lists[start + row, place] = bits[row, column].int() << 16 | column.int()
    return Packed(columns, words, scales, lists[:, : -(-longest // LISTED) * LISTED].contiguous())


def _encode(bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The words, the scales, and which weights are exceptions."""
    exponents = bits >> 7 & 255
    highest = exponents.masked_fill(exponents > _HIGHEST, 0).amax(1, keepdim=True)
    shift = (highest - _SPAN).clamp(min=0)
    coded = (exponents > shift) & (exponents <= _HIGHEST)
    codes = torch.where(coded, bits - (shift << 7), bits & ~0x7FFF)
    runs = F.pad(codes, (0, -codes.shape[1] % RUN)).view(len(codes), -1, 4, RUN // 4)
    last = runs[:, :, 3]
    lent = torch.stack([last, last >> 4, last >> 8 | last >> 12], dim=2) & 15
    words = (runs[:, :, :3] | lent << 11).flatten(1).view(torch.int32)
    scales = (shift[:, 0].int() + 127 << 23).view(torch.float32)
    return words, scales, ~coded & (bits & 0x7FFF != 0)
