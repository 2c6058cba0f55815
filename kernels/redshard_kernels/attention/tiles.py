"""Cuts a step's attention into tiles that keep the whole device busy.

A tile is six numbers: first token, token count, row, first key, end of keys, part. Where several
tiles cover a token, each writes a partial result under its own part number; a part of -1 writes
the final result. `places` holds each token's first workspace slot and its number of parts.

Tables are padded with empty tiles to sizes that depend on the step's token count alone, so one
captured graph serves any mix of lengths.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from redshard_kernels.attention.base import Ints, Layout
from redshard_kernels.types import PAGE_SIZE

FIRST, COUNT, ROW, START, STOP, PART = range(6)
_REUSES = PAGE_SIZE - 1
"""After this a split is uneven, and a window may have left a shared page behind."""


class TileKind(NamedTuple):
    tokens: int
    fill: int
    """This many tiles occupy the device."""
    shortest: int
    """Keys are not split into ranges shorter than this."""


@dataclass(frozen=True)
class Tiler:
    narrow: TileKind
    wide: TileKind
    max_entries: int

    @property
    def slots(self) -> int:
        """The workspace. Splitting needs the first two terms, and sharing is off past the third."""
        narrow = self._narrow_fill(self.max_entries) * self.narrow.tokens
        return 2 * narrow + 2 * self.wide.fill * self.wide.tokens + 8 * self.max_entries

    def cut(self, layout: Layout, wanted: Ints | None = None) -> list[Ints]:
        """Narrow tiles, wide tiles and places, for all entries or the `wanted` ones."""
        spans = np.zeros((len(layout.rows), 6), np.int32)
        spans[:, FIRST], spans[:, COUNT] = layout.firsts[:-1], layout.counts
        spans[:, ROW], spans[:, STOP] = layout.rows, layout.starts + layout.counts
        prefixes = []
        if layout.window:
            spans[:, START] = np.maximum(0, layout.oldest - layout.slack) // PAGE_SIZE * PAGE_SIZE
        for first, stop, length in layout.shared:
            if layout.window and layout.oldest[first:stop].any():
                continue
            token, _, row, start, _, _ = spans[first].tolist()
            prefixes.append([token, int(layout.firsts[stop]) - token, row, start, length, 0])
            spans[first:stop, START] = length
        if wanted is not None:
            spans = spans[wanted]
        is_wide = spans[:, COUNT] > self.narrow.tokens

        parts = np.zeros(layout.tokens, np.int32)
        wide = np.zeros((0, 6), np.int32)
        if prefixes or is_wide.any():
            chunks, spans = spans[is_wide], spans[~is_wide]
            if not prefixes and layout.tokens <= self.max_entries and self._are_slight(chunks):
                blocks = _blocks(chunks.tolist(), self.narrow.tokens, layout)
                spans = np.concatenate([spans, np.array(blocks, np.int32)])
            else:
                wide = self._cut_wide(prefixes, chunks.tolist(), parts, layout)
        narrow = self._cut_narrow(spans, parts)

        whole = parts == 1
        parts[whole] = 0
        any_wide = bool(len(wide) or layout.shared) or layout.tokens > self.max_entries
        tables = self.blank(layout.tokens, any_wide)
        places = tables[2]
        places[:, 1] = parts
        np.add.accumulate(parts[:-1], out=places[1:, 0])
        if layout.shared and places[-1].sum() > self.slots:
            return self.cut(replace(layout, shared=()), wanted)
        for kind, tiles in enumerate((narrow, wide)):
            if len(tiles):
                tiles[:, PART] -= whole[tiles[:, FIRST]]
                if len(tiles) > len(tables[kind]):
                    tables[kind] = tiles
                tables[kind][: len(tiles)] = tiles
        return tables

    def blank(self, tokens: int, any_wide: bool) -> list[Ints]:
        entries = min(tokens, self.max_entries)
        narrow = entries + self._narrow_fill(entries)
        wide = -(-tokens // self.wide.tokens) * 2 + self.wide.fill + 8 if any_wide else 0
        return [np.zeros(shape, np.int32) for shape in [(narrow, 6), (wide, 6), (tokens, 2)]]

    def _narrow_fill(self, entries: int) -> int:
        """Contexts of many different lengths need finer pieces to end together."""
        return min(4 * self.narrow.fill, self.narrow.fill + entries * 3 // 2)

    def _are_slight(self, chunks: Ints) -> bool:
        """Whether narrow tiles would end, rereading the keys, before the shortest wide one."""
        reads = -(-chunks[:, COUNT] // self.narrow.tokens) @ (chunks[:, STOP] - chunks[:, START])
        return bool(reads <= self.narrow.fill * self.wide.shortest)

    def _cut_narrow(self, spans: Ints, parts: Ints) -> Ints:
        pieces = _pieces(spans, self._narrow_fill(len(spans)), self.narrow.shortest)
        first, count = spans[:, FIRST], spans[:, COUNT]
        spans[:, PART] = earlier = parts[first]
        parts[first] = total = earlier + pieces
        for offset in range(1, count.max(initial=0)):
            parts[first + np.minimum(offset, count - 1)] = total
        return _split(spans, pieces)

    def _cut_wide(
        self, prefixes: list[list[int]], chunks: list[list[int]], parts: Ints, layout: Layout
    ) -> Ints:
        size, blocks = self.wide.tokens, []
        for first, count, row, start, stop, _ in prefixes:
            for at in range(0, count, size):
                blocks.append([first + at, min(size, count - at), row, start, stop, 0])
        blocks += _blocks(chunks, size, layout)
        spans = np.array(blocks, np.int32)
        pieces = _pieces(spans, self.wide.fill, self.wide.shortest)
        for block, (first, count, *_) in enumerate(blocks):
            spans[block, PART] = parts[first]
            parts[first : first + count] += pieces[block]
        return _split(spans, pieces)


class SteadyTiler:
    """While the same requests decode, a step's tiles are the last step's with one more key."""

    def __init__(self, tiler: Tiler) -> None:
        self.tiler = tiler
        self._expected: object = None
        self._tables: list[Ints] = []
        self._uses = 0

    def cut(self, layout: Layout) -> list[Ints]:
        """The next call may change the result."""
        if layout.firsts[-1] != len(layout.rows) or layout.slack:
            return self.tiler.cut(layout)
        step, starts = (layout.tokens, layout.rows.tobytes(), layout.shared), layout.starts
        if self._expected == (step, starts.tobytes()) and self._uses < _REUSES:
            narrow = self._tables[0]
            if not self._uses:
                last = (narrow[:, STOP] == starts[narrow[:, FIRST]]) & (narrow[:, COUNT] > 0)
                self._growth = last & (narrow[:, START] < narrow[:, STOP])
            narrow[:, STOP] += self._growth
            self._uses += 1
        else:
            self._tables, self._uses = self.tiler.cut(layout), 0
        self._expected = (step, (starts + 1).tobytes())
        return self._tables


def _blocks(chunks: list[list[int]], size: int, layout: Layout) -> list[list[int]]:
    """Cuts each chunk's tokens into spans of at most `size`."""
    blocks = []
    for first, count, row, start, stop, _ in chunks:
        for at in range(0, count, size):
            later = max(0, count - at - size)  # no token sees the keys of later ones
            if layout.window:
                oldest = stop - count + at - layout.slack - layout.window + 1
                start = max(start, oldest // PAGE_SIZE * PAGE_SIZE)
            blocks.append([first + at, count - at - later, row, start, stop - later, 0])
    return blocks


def _pieces(spans: Ints, fill: int, shortest: int) -> Ints:
    """How many ranges to split each span into, so that none is much over its share of the work."""
    lengths = spans[:, STOP] - spans[:, START]
    share = max(shortest, -(-int(lengths.sum()) // fill))
    pieces: Ints = np.maximum(1, (lengths + share // 2) // share)
    return pieces


def _split(spans: Ints, pieces: Ints) -> Ints:
    """Splits keys evenly at page boundaries. The longest tiles come first, to end together."""
    tiles = spans.repeat(pieces, axis=0)
    if len(tiles) > len(spans):
        step = -((spans[:, START] - spans[:, STOP]) // (pieces * PAGE_SIZE)) * PAGE_SIZE
        step = step.repeat(pieces)
        index = np.arange(len(tiles), dtype=np.int32) - (pieces.cumsum() - pieces).repeat(pieces)
        tiles[:, START] += index * step
        tiles[:, STOP] = np.minimum(tiles[:, STOP], tiles[:, START] + step)
        tiles[:, PART] += index
    return tiles[(tiles[:, START] - tiles[:, STOP]).argsort(kind="stable")]
