"""Turns a step's entries into inputs for each token, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.rows import Rows
from redshard_kernels.types import PAGE_SIZE, Inputs

LONGEST_MATCH = 12


def gather_inputs(rows: Rows, entries: Tensor, pages: Tensor, out: Inputs) -> None:
    """Fills `out` from entries of (row, first token, count, page shift), and advances those rows.

    `pages` has a line for each group, as `out.slots` does, with the pages that the entries begin,
    each at its index in its table plus the shift.
    Entries that are not used have a count of 0. Tokens past the last are padding, in page 0.
    """
    own_rows, firsts, counts, page_shifts = entries[entries[:, 2] > 0].unbind(1)
    starts = rows.computed[own_rows, 0]
    rows.computed[own_rows, 0] = starts + counts
    row, shift = (column.repeat_interleave(counts) for column in (own_rows, starts - firsts))
    position = torch.arange(len(row), device=row.device) + shift
    index, offset = position // PAGE_SIZE, position % PAGE_SIZE
    begins, tables = offset == 0, rows.pages[:, : len(pages)]  # a draft model uses only the first
    given = index + page_shifts.repeat_interleave(counts)
    tables[row[begins], :, index[begins]] = pages.T[given[begins]]
    padding = (0, len(out.tokens) - len(row))
    out.tokens.copy_(F.pad(rows.tokens[row, position], padding))
    out.positions.copy_(F.pad(position, padding))
    out.slots.copy_(F.pad(tables[row, :, index].T * PAGE_SIZE + offset, padding))


def draft_from_history(rows: Rows, picks: Tensor, depths: Tensor) -> None:
    """Writes after each row's last token what followed the longest, then latest, match of its end.

    Drafts that reach the end of the history go round again.
    """
    for row, depth in zip(picks[depths > 0].tolist(), depths[depths > 0].tolist(), strict=True):
        tokens, last = rows.tokens[row], int(rows.computed[row])
        padded = F.pad(tokens[: last + 1], (LONGEST_MATCH - 1, 0), value=-1)
        windows = padded.unfold(0, LONGEST_MATCH, 1).flip(1)
        lengths = (windows[:-1] == windows[-1]).cumprod(dim=1).sum(dim=1)
        period = 1 + int(lengths.flip(0).argmax())
        steps = torch.arange(depth, device=tokens.device)
        tokens[last + 1 + steps] = tokens[last + 1 - period + steps % period]
