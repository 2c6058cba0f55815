"""Prompts through a vendor's Flash Attention v2, and the rest of the step through our kernel.

The vendor kernel gets contiguous keys, gathered from the cache: its paged form needs pages of 128
tokens, and exists in only one of its two ROCm builds.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from redshard_kernels import paging
from redshard_kernels.attention.base import Attend, Attention, Ints, Layout, Prepared, cache_rows
from redshard_kernels.types import Heads, LayerCache, Softmax


class Lengths(NamedTuple):
    """Where each sequence begins among the queries and the keys, and the longest of each."""

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int


Varlen = Callable[[Tensor, Tensor, Tensor, Lengths, int, float | None], Tensor]
"""Queries, keys, values, their lengths, the window or 0, and the scale."""

MIN_GATHER_QUERIES = 128
"""Fewer queries than this do not repay copying a cached context."""


def flash_attn_varlen() -> Varlen:
    """Raises ImportError where flash-attn is not installed."""
    from flash_attn import flash_attn_varlen_func

    def varlen(
        q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int, scale: float | None
    ) -> Tensor:
        out: Tensor = flash_attn_varlen_func(
            q, k, v, *lengths,
            softmax_scale=scale, causal=True, window_size=(window - 1, 0) if window else (-1, -1),
        )  # fmt: skip
        return out

    return varlen


def torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int, scale: float | None
) -> Tensor:
    """The copy of Flash Attention v2 inside torch."""
    left, right = (window - 1, 0) if window else (None, None)
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, 0.0, True, False,
        scale=scale, window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip
    return out


class PartialAttention(Attention, Protocol):
    def prepare(self, layout: Layout, wanted: Ints | None = None) -> Prepared: ...


class FlashAttention:
    def __init__(self, heads: Heads, varlen: Varlen, rest: PartialAttention, max_keys: int) -> None:
        """`max_keys` bounds the copy. Entries that would pass it are left to `rest`."""
        self.heads, self.varlen, self.rest, self.max_keys = heads, varlen, rest, max_keys

    def blanks(self, tokens: int, window: int) -> list[Prepared]:
        """The vendor kernel takes its lengths from the host, so its steps run without a graph."""
        return self.rest.blanks(tokens, window)

    def prepare(self, layout: Layout) -> Prepared:
        lengths = layout.starts + layout.counts - layout.oldest
        chosen = layout.counts >= np.where(layout.starts, MIN_GATHER_QUERIES, 2)
        for first, stop, _ in layout.shared:
            chosen[first:stop] = False
        chosen &= (lengths * chosen).cumsum() <= self.max_keys
        if not chosen.any():
            return self.rest.prepare(layout)

        rest = self.rest.prepare(layout, np.flatnonzero(~chosen).astype(np.int32))
        counts, lengths = layout.counts[chosen], lengths[chosen]
        q_at, k_at = (np.insert(x.cumsum(dtype=np.int32), 0, 0) for x in (counts, lengths))
        longest, total_keys = (int(counts.max()), int(lengths.max())), int(k_at[-1])
        shifts = (layout.firsts[:-1][chosen] - q_at[:-1]).repeat(counts)
        tokens = np.arange(q_at[-1], dtype=np.int32) + shifts
        own = [q_at, k_at, layout.rows[chosen], layout.oldest[chosen] - k_at[:-1], tokens]

        def bind(tables: list[Tensor], positions: Tensor, pages: Tensor) -> Attend:
            q_at, k_at, rows, key_shifts, tokens, *rest_tables = tables
            attend_rest = rest.bind(rest_tables, positions, pages)
            key = torch.arange(total_keys, dtype=torch.int32, device=pages.device)[:, None]
            entry = torch.searchsorted(k_at, key, right=True) - 1
            head = torch.arange(self.heads.kv, device=pages.device)
            context = cache_rows(pages, rows[entry], key + key_shifts[entry], head, self.heads.kv)
            tokens, lengths = tokens.long(), Lengths(q_at, k_at, *longest)

            def attend(queries: Tensor, cache: LayerCache, softmax: Softmax) -> Tensor:
                assert not softmax.cap and softmax.sinks is None
                out = attend_rest(queries, cache, softmax)
                k, v = paging.read(cache, context, queries.dtype)
                result = self.varlen(queries[tokens], k, v, lengths, layout.window, softmax.scale)
                return out.index_copy_(0, tokens, result.flatten(1))

            return attend

        return Prepared(own + rest.tables, bind)
