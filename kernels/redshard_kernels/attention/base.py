"""What every attention backend takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from redshard_kernels.types import PAGE_SIZE, LayerCache, Softmax

Ints = NDArray[np.int32]

Attend = Callable[[Tensor, LayerCache, Softmax], Tensor]
"""Causal attention for one step, from queries to (tokens, heads * head size)."""


@dataclass(frozen=True)
class Layout:
    """A step as the host sees it: entry `i` has `counts[i]` tokens of `rows[i]` at `starts[i]`."""

    rows: Ints
    starts: Ints
    counts: Ints
    tokens: int
    """The sum of the counts, plus padding."""
    shared: Sequence[tuple[int, int, int]] = ()
    """Entries `first` up to `stop` have the same first `length` keys. Outer runs come first."""
    window: int = 0
    """How many keys a token sees, its own included, or 0 for all. Older pages may be gone."""
    slack: int = 0
    """The starts of entries that decode may be too high by this much. Their positions are true."""

    @cached_property
    def firsts(self) -> Ints:
        """Where each entry's tokens begin in the step, and then where the last one's end."""
        firsts = np.zeros(len(self.counts) + 1, np.int32)
        self.counts.cumsum(out=firsts[1:])
        return firsts

    @property
    def oldest(self) -> Ints:
        """Each entry's first key that any of its tokens sees."""
        return np.maximum(0, self.starts - self.window + 1) if self.window else 0 * self.starts


class Prepared(NamedTuple):
    tables: list[Ints]
    """To be copied to the device. Steps whose tables have equal shapes launch equal kernels."""
    bind: Callable[[list[Tensor], Tensor, Tensor], Attend]
    """Takes those copies, the positions of the tokens, and all rows' page tables."""


class Attention(Protocol):
    def prepare(self, layout: Layout) -> Prepared: ...

    def blanks(self, tokens: int, window: int) -> list[Prepared]:
        """A step that does nothing, for each set of table shapes that is worth a graph."""


def cache_rows(pages: Tensor, row: Tensor, position: Tensor, head: Tensor, heads: int) -> Tensor:
    """Indices into a cache viewed as (-1, head size). The three index arguments broadcast."""
    page = pages[row, position // PAGE_SIZE].long()
    return (page * heads + head) * PAGE_SIZE + position % PAGE_SIZE
