"""Exact sampling with no sort.

A draw is the highest score after Gumbel noise is added. `score_chunks` finds that in parallel,
and `draw` settles on it.

The lines behind drafts are scored at once too, each as if the drafts before it were right.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from redshard_kernels import rows
from redshard_kernels.gpu.filters import RUN, TEMPERATURE, draw_allowed, filters
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.noise import INF, LIMIT, gumbel, highest, real
from redshard_kernels.rows import Picks, Rows
from redshard_kernels.twin_sampling import Part

REPETITION, PRESENCE = tl.constexpr(rows.REPETITION), tl.constexpr(rows.PRESENCE)
FREQUENCY, UNDRAWN = tl.constexpr(rows.FREQUENCY), tl.constexpr(rows.UNDRAWN)
BIASED, MASKED_UNTIL = tl.constexpr(rows.BIASED), tl.constexpr(rows.MASKED_UNTIL)
_CHUNK_RUNS = 16


def sample(
    launch: Launcher, logits: Tensor, own: Rows, picks: Picks, out: Tensor, part: Part | None
) -> None:
    count, vocab = logits.shape
    chunks = triton.cdiv(part.widest if part else vocab, _CHUNK_RUNS * RUN.value)
    scores, maxima, best = (
        out.new_empty(count, chunks * width, dtype=torch.float32)
        for width in (_CHUNK_RUNS * RUN.value, _CHUNK_RUNS, 1)
    )
    live, best_ids = out.new_empty(maxima.shape), out.new_empty(best.shape)
    state = (*picks[:3], own.settings, own.computed, own.seen, own.tokens, own.stride)
    launch(
        score_chunks, (count, chunks), *state, own.bias, own.mask, picks.masked, picks.masks,
        picks.masks.stride(0), logits, logits.stride(0), scores, maxima, best, best_ids,
        VOCAB=vocab, RUNS=_CHUNK_RUNS, FIRST=part.first if part else 0,
    )  # fmt: skip
    if part:
        best, best_ids = part.gather(best), part.gather(best_ids)
        chunks = best.shape[1]
    launch(
        draw, (count,), *state, scores, maxima, live, best, best_ids, out,
        CHUNKS=chunks, RUNS=_CHUNK_RUNS, BLOCK_CHUNKS=triton.next_power_of_2(chunks),
        BLOCK_RUNS=64, num_warps=16, num_stages=1,
    )  # fmt: skip


@triton.jit
def score_chunks(
    picks: tl.tensor,
    drafts: tl.tensor,
    places: tl.tensor,
    settings: tl.tensor,
    computed: tl.tensor,
    seen: tl.tensor,
    history: tl.tensor,
    row_stride: tl.tensor,
    bias: tl.tensor,
    row_masks: tl.tensor,
    masked: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    best: tl.tensor,
    best_ids: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> None:
    """One program for each pick and chunk of RUNS runs. A best of infinity means bad logits.

    The logits are those of VOCAB ids, from FIRST.
    """
    pick = tl.program_id(0).to(tl.int64)
    row = tl.load(picks + pick).to(tl.int64)
    place, own_mask = tl.load(places + pick), tl.load(masked + pick)
    if row < 0:
        return
    settings += row * row_stride
    chunk = pick * tl.num_programs(1) + tl.program_id(1)
    local = tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    columns = tl.program_id(1) * RUNS * RUN + local
    ids, inside = FIRST + columns, columns < VOCAB
    x = tl.load(logits + pick * logit_stride + columns, mask=inside, other=-INF).to(tl.float32)
    broken = ~(x < INF)

    position = tl.load(computed + row * row_stride) - tl.load(drafts + pick - place) + place
    if position < tl.load(settings + MASKED_UNTIL):
        x = _allow(x, row_masks + row * row_stride, ids, inside)
    if own_mask >= 0:
        x = _allow(x, masks + own_mask * mask_stride, ids, inside)
    possible = x > -INF
    if tl.load(settings + BIASED) > 0:
        x += tl.load(bias + row * row_stride + ids, mask=inside).to(tl.float32, bitcast=True)
    repetition = real(settings, REPETITION)
    presence, frequency = real(settings, PRESENCE), real(settings, FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        marks = tl.load(seen + row * row_stride + ids, mask=inside, other=0)
        for back in range(place):
            marks += tl.where(
                ids == tl.load(history + row * row_stride + position - 1 - back), 2, 0
            )
        x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= frequency * (marks >> 1) + tl.where(marks > 1, presence, 0.0)

    temperature = real(settings, TEMPERATURE)
    if temperature > 0:
        x = tl.maximum(x / temperature, -LIMIT)
    x = tl.where(possible, tl.minimum(x, LIMIT), -INF)
    if filters(settings):
        tl.store(scores + chunk * RUNS * RUN + local, x)
        tl.store(maxima + chunk * RUNS + tl.arange(0, RUNS), tl.max(x, axis=1))
    if temperature > 0:
        x += gumbel(settings, position, ids)
    value, token = highest(tl.where(broken, INF, x), ids)
    tl.store(best + chunk, value)
    tl.store(best_ids + chunk, token)


@triton.jit
def draw(
    picks: tl.tensor,
    drafts: tl.tensor,
    places: tl.tensor,
    settings: tl.tensor,
    computed: tl.tensor,
    seen: tl.tensor,
    history: tl.tensor,
    row_stride: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    best_ids: tl.tensor,
    out: tl.tensor,
    CHUNKS: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """The program of a row's first pick settles on its tokens, and appends them to the row."""
    pick = tl.program_id(0).to(tl.int64)
    row, last = tl.load(picks + pick).to(tl.int64), pick + tl.load(drafts + pick)
    if (row < 0) | (tl.load(places + pick) > 0):
        return
    settings, history = settings + row * row_stride, history + row * row_stride
    position = tl.load(computed + row * row_stride) - (last - pick).to(tl.int32)
    chunk, stop = tl.arange(0, BLOCK_CHUNKS), last + 1
    while pick < stop:
        draft = tl.load(history + position)
        value, token = highest(
            tl.load(best + pick * CHUNKS + chunk, mask=chunk < CHUNKS, other=-INF),
            tl.load(best_ids + pick * CHUNKS + chunk, mask=chunk < CHUNKS, other=0),
        )
        if filters(settings) & (value < INF):
            runs: tl.constexpr = CHUNKS * RUNS
            run = tl.arange(0, BLOCK_CHUNKS * RUNS)
            tops = tl.load(maxima + pick * runs + run, mask=run < runs, other=-INF)
            token = draw_allowed(
                token, settings, position, scores + pick * runs * RUN, tops, run,
                live + pick * runs, BLOCK_RUNS,
            )  # fmt: skip
        tl.debug_barrier()  # every thread has read the draft, and the row's length
        tl.store(history + position, token)
        tl.atomic_add(seen + row * row_stride + token, 2, sem="relaxed")
        tl.store(out + pick, tl.where(value < INF, token, -1))
        stop = tl.where((token == draft) & (value < INF), stop, pick)
        pick, position = pick + 1, position + 1
    tl.store(computed + row * row_stride, position - 1)
    while pick <= last:
        tl.store(out + pick, UNDRAWN)
        pick += 1


@triton.jit
def _allow(x: tl.tensor, mask: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    bits = tl.load(mask + ids // 32, mask=inside, other=0)
    return tl.where((bits >> (ids % 32)) & 1 == 1, x, -INF)
