"""Turns a step's entries into inputs for each token, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.rows import Rows
from redshard_kernels.types import PAGE_SIZE, Inputs


def gather_inputs(rows: Rows, entries: Tensor, pages: Tensor, out: Inputs) -> None:
    """Fills `out` from entries of (row, first token, count, first page), and advances those rows.

    `pages` has a line for each group, as `out.slots` does, with the pages that the entries begin.
    Entries that are not used have a count of 0. Tokens past the last are padding, in page 0.
    """
    own_rows, firsts, counts, _ = entries[entries[:, 2] > 0].unbind(1)
    starts = rows.computed[own_rows, 0]
    rows.computed[own_rows, 0] = starts + counts
    row, shift = (column.repeat_interleave(counts) for column in (own_rows, starts - firsts))
    position = torch.arange(len(row), device=row.device) + shift
    index, offset = position // PAGE_SIZE, position % PAGE_SIZE
    begins = offset == 0
    rows.pages[row[begins], :, index[begins]] = pages.T[: int(begins.sum())]
    padding = (0, len(out.tokens) - len(row))
    out.tokens.copy_(F.pad(rows.tokens[row, position], padding))
    out.positions.copy_(F.pad(position, padding))
    out.slots.copy_(F.pad(rows.pages[row, :, index].T * PAGE_SIZE + offset, padding))
