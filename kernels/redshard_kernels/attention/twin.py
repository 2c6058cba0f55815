"""Paged attention in plain torch: gather each context, then call torch's own attention."""

from collections import defaultdict
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels import paging
from redshard_kernels.attention.base import Attend, Layout, Prepared, cache_rows
from redshard_kernels.types import Heads, LayerCache, Softmax

_BATCH_KEYS = 16384


class TorchAttention:
    def __init__(self, heads: Heads) -> None:
        self.heads = heads

    def prepare(self, layout: Layout) -> Prepared:
        def bind(_: list[Tensor], positions: Tensor, pages: Tensor) -> Attend:
            batches = [_Batch(self.heads, layout, own, positions, pages) for own in _alike(layout)]

            def attend(queries: Tensor, cache: LayerCache, softmax: Softmax) -> Tensor:
                out = queries.new_zeros(len(queries), self.heads.query * self.heads.size)
                for batch in batches:
                    out[batch.tokens] = batch.attend(queries, cache, softmax)
                return out

            return attend

        return Prepared([], bind)

    def blanks(self, tokens: int, window: int) -> list[Prepared]:
        nothing = np.zeros(0, np.int32)
        return [self.prepare(Layout(nothing, nothing, nothing, tokens, window=window))]


def _alike(layout: Layout) -> list[list[int]]:
    """Batches of entries with equal query counts and similar contexts, so little is padding."""
    groups = defaultdict(list)
    lengths = layout.starts + layout.counts - layout.oldest
    for entry, (length, count) in enumerate(zip(lengths.tolist(), layout.counts, strict=True)):
        groups[count, max(128, 1 << length.bit_length())].append(entry)
    return [
        entries[at : at + size]
        for (_, length), entries in groups.items()
        for size in [max(1, _BATCH_KEYS // length)]
        for at in range(0, len(entries), size)
    ]


class _Batch:
    def __init__(
        self, heads: Heads, layout: Layout, entries: list[int], positions: Tensor, pages: Tensor
    ) -> None:
        device, count = pages.device, int(layout.counts[entries[0]])
        row, first = (
            torch.from_numpy(column[entries]).to(device)[:, None]
            for column in (layout.rows, layout.firsts)
        )
        start = positions[first]
        oldest = (start - layout.window + 1).clamp(min=0) if layout.window else 0 * start
        offsets = torch.arange(count, device=device)
        longest = int((layout.starts - layout.oldest)[entries].max()) + count
        keys = (oldest + torch.arange(longest, device=device))[:, None]
        # Padding repeats the last key: a slot past it may hold NaN, which no mask can hide.
        stored = keys.minimum(start[:, None] + count - 1)
        head = torch.arange(heads.kv, device=device)[:, None]
        self.heads, self.tokens = heads, first + offsets
        self.context = cache_rows(pages, row[:, None], stored, head, heads.kv)
        position = (start + offsets).repeat(1, heads.group)[:, None, :, None]

        @cache
        def mask(dtype: torch.dtype) -> Tensor:
            hidden = keys[:, None] > position
            if layout.window:
                hidden |= keys[:, None] <= position - layout.window
            return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)

        self.mask = mask

    def attend(self, queries: Tensor, cache: LayerCache, softmax: Softmax) -> Tensor:
        """A KV head's query heads are folded into the query axis, so its keys are read once."""
        (batch, count), (_, kv_heads, size) = self.tokens.shape, self.heads
        q = queries[self.tokens].permute(0, 2, 1, 3).reshape(batch, kv_heads, -1, size)
        k, v = paging.read(cache, self.context, q.dtype)
        if softmax.cap or softmax.sinks is not None:
            out = self._chances(q.float(), k.float(), softmax).to(v.dtype) @ v
        else:
            out = F.scaled_dot_product_attention(q, k, v, self.mask(q.dtype), scale=softmax.scale)
        return out.reshape(batch, -1, count, size).transpose(1, 2).flatten(2)

    def _chances(self, q: Tensor, k: Tensor, softmax: Softmax) -> Tensor:
        scores = q @ k.mT * (softmax.scale or self.heads.size**-0.5)
        if softmax.cap:
            scores = softmax.cap * torch.tanh(scores / softmax.cap)
        scores += self.mask(scores.dtype)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if softmax.sinks is not None:
            sinks = softmax.sinks.repeat_interleave(self.tokens.shape[1])
            total = total.logaddexp(sinks.float().view(self.heads.kv, -1, 1))
        return (scores - total).exp()
