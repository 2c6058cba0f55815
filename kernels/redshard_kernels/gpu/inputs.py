"""Turns a step's entries into inputs for each token, from the rows on the device."""

import triton
import triton.language as tl
from torch import Tensor

from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.rows import Rows
from redshard_kernels.twin_inputs import LONGEST_MATCH
from redshard_kernels.types import PAGE_SIZE, Inputs


def gather(launch: Launcher, rows: Rows, entries: Tensor, pages: Tensor, out: Inputs) -> None:
    launch(
        gather_inputs, (len(entries),), entries, pages, rows.computed, rows.pages, rows.tokens,
        rows.stride, rows.pages.stride(1), pages.stride(0), *out, out.slots.stride(0),
        len(out.tokens), GROUPS=len(pages), PAGE=PAGE_SIZE, BLOCK=512,
    )  # fmt: skip


def draft(launch: Launcher, rows: Rows, picks: Tensor, depths: Tensor) -> None:
    launch(
        draft_from_history, (len(picks),), picks, depths, rows.computed, rows.tokens, rows.stride,
        LONGEST=LONGEST_MATCH, BLOCK=2048, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["total", "begun_stride", "slots_stride"])
def gather_inputs(
    entries: tl.tensor,
    begun: tl.tensor,
    computed: tl.tensor,
    tables: tl.tensor,
    history: tl.tensor,
    row_stride: tl.tensor,
    table_stride: tl.tensor,
    begun_stride: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    total: tl.tensor,
    GROUPS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program an entry. The last entry is never used, and marks where padding begins."""
    entry = entries + tl.program_id(0) * 4
    row, first, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    start, own = tl.load(computed + row * row_stride), begun + tl.load(entry + 3)
    known = tl.cdiv(start, PAGE)
    span = tl.where(tl.program_id(0) == tl.num_programs(0) - 1, total - first, count)
    for block in range(0, span, BLOCK):
        at = block + tl.arange(0, BLOCK)
        real = at < count
        position = tl.where(real, start + at, 0)
        token = tl.load(history + row * row_stride + position, mask=real, other=0)
        tl.store(tokens + first + at, token, mask=at < span)
        tl.store(positions + first + at, position, mask=at < span)
        index, offset = position // PAGE, position % PAGE
        new = real & (index >= known)
        for group in tl.static_range(GROUPS):
            table = tables + row * row_stride + group * table_stride + index
            page = tl.load(own + group * begun_stride + index, mask=new, other=0)
            page += tl.load(table, mask=real & ~new, other=0)
            tl.store(table, page, mask=new & (offset == 0))
            tl.store(slots + group * slots_stride + first + at, page * PAGE + offset, at < span)
    tl.debug_barrier()  # every thread has read the old length
    tl.store(computed + row * row_stride, start + count, mask=count > 0)


@triton.jit
def draft_from_history(
    picks: tl.tensor,
    depths: tl.tensor,
    computed: tl.tensor,
    history: tl.tensor,
    row_stride: tl.tensor,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    depth = tl.load(depths + tl.program_id(0))
    if depth == 0:
        return
    row = tl.load(picks + tl.program_id(0)).to(tl.int64) * row_stride
    tokens, last = history + row, tl.load(computed + row)
    best = tl.zeros((BLOCK,), tl.int32)  # a match's length, above the place where it ends
    for block in range(0, last, BLOCK):
        end = block + tl.arange(0, BLOCK)
        matching, length = end < last, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            earlier = tl.load(tokens + end - back, mask=(end >= back) & (end < last), other=-1)
            matching &= (end >= back) & (earlier == tl.load(tokens + tl.maximum(last - back, 0)))
            length += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(end < last, length << 26 | end, 0))
    period = last - (tl.max(best) & (1 << 26) - 1)
    for step in range(depth):
        tl.store(tokens + last + 1 + step, tl.load(tokens + last + 1 - period + step % period))
