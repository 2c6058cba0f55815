"""Exact sampling with no sort.

A draw is the highest score after Gumbel noise is added. `score_chunks` finds that in parallel.
Where a request filters, `draw` then checks the winner, and if it is not allowed draws again among
the tokens that score higher. The allowed tokens always remain among those and the noise does not
change, so this ends on the best allowed token, just as filtering first would.

The lines behind drafts are scored at once too, each as if the drafts before it were right.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from redshard_kernels import rows
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.rows import Picks, Rows
from redshard_kernels.twin_sampling import SCORE_LIMIT, Part

TEMPERATURE, TOP_P = tl.constexpr(rows.TEMPERATURE), tl.constexpr(rows.TOP_P)
MIN_P, TOP_K = tl.constexpr(rows.MIN_P), tl.constexpr(rows.TOP_K)
REPETITION, PRESENCE = tl.constexpr(rows.REPETITION), tl.constexpr(rows.PRESENCE)
FREQUENCY = tl.constexpr(rows.FREQUENCY)
SEED_LOW, SEED_HIGH = tl.constexpr(rows.SEED_LOW), tl.constexpr(rows.SEED_HIGH)
BIASED, MASKED_UNTIL = tl.constexpr(rows.BIASED), tl.constexpr(rows.MASKED_UNTIL)
LIMIT, INF = tl.constexpr(SCORE_LIMIT), tl.constexpr(float("inf"))
UNDRAWN = tl.constexpr(rows.UNDRAWN)
RUN = tl.constexpr(128)
"""Scores are kept in runs, each with its maximum, so that a pass can skip runs that are too low."""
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
    repetition = _real(settings, REPETITION)
    presence, frequency = _real(settings, PRESENCE), _real(settings, FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        marks = tl.load(seen + row * row_stride + ids, mask=inside, other=0)
        for back in range(place):
            marks += tl.where(
                ids == tl.load(history + row * row_stride + position - 1 - back), 2, 0
            )
        x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= frequency * (marks >> 1) + tl.where(marks > 1, presence, 0.0)

    temperature = _real(settings, TEMPERATURE)
    if temperature > 0:
        x = tl.maximum(x / temperature, -LIMIT)
    x = tl.where(possible, tl.minimum(x, LIMIT), -INF)
    if _filters(settings):
        tl.store(scores + chunk * RUNS * RUN + local, x)
        tl.store(maxima + chunk * RUNS + tl.arange(0, RUNS), tl.max(x, axis=1))
    if temperature > 0:
        x += _gumbel(settings, position, ids)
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
        if _filters(settings) & (value < INF):
            runs: tl.constexpr = CHUNKS * RUNS
            run = tl.arange(0, BLOCK_CHUNKS * RUNS)
            tops = tl.load(maxima + pick * runs + run, mask=run < runs, other=-INF)
            token = _draw_allowed(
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


@triton.jit
def _draw_allowed(
    token: tl.tensor,
    settings: tl.tensor,
    position: tl.tensor,
    scores: tl.tensor,
    tops: tl.tensor,
    run: tl.tensor,
    live: tl.tensor,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, peak = tl.load(settings + TOP_K), _real(settings, TOP_P), tl.max(tops)
    floor = tl.full((), -LIMIT, tl.float32)
    if _real(settings, MIN_P) > 0:
        floor = peak + tl.log(_real(settings, MIN_P))
    if top_k > 0:  # if k runs reach a score then k tokens do, so it is a safe first floor
        low, high = tl.maximum(floor, peak - 64), peak
        for _ in range(12):
            middle = (low + high) / 2
            enough = tl.sum((tops >= middle).to(tl.int32)) >= top_k
            floor = tl.where(enough, middle, floor)
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    alive = (tops >= floor).to(tl.int32)
    tl.store(live + tl.cumsum(alive) - 1, run, mask=alive > 0)
    count = tl.sum(alive)
    tl.debug_barrier()
    if top_k > 0:
        floor = _kth_score(scores, live, count, top_k, floor, peak, BLOCK_RUNS)

    allowed = _allowed(scores, live, count, token, floor, peak, top_p, BLOCK_RUNS)
    while allowed == 0:
        rejected = tl.load(scores + token)
        value = tl.full((BLOCK_RUNS, RUN), -INF, tl.float32)
        winner = tl.zeros((BLOCK_RUNS, RUN), tl.int32)
        for block in range(0, count, BLOCK_RUNS):
            x, ids = _live_scores(scores, live, block, count, BLOCK_RUNS)
            x = tl.where((x > rejected) & (x >= floor), x + _gumbel(settings, position, ids), -INF)
            value, winner = tl.maximum(value, x), tl.where(x > value, ids, winner)
        token = highest(value, winner)[1]
        allowed = _allowed(scores, live, count, token, floor, peak, top_p, BLOCK_RUNS)
    return token


@triton.jit
def _kth_score(
    scores: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """The k-th highest score, or `low` if that is higher. Each halving snaps to a real score."""
    while low < high:
        pivot = (low + high) / 2
        pivot = tl.where(pivot < high, pivot, low)
        over = tl.zeros((BLOCK_RUNS, RUN), tl.int32)
        next_up = tl.full((BLOCK_RUNS, RUN), INF, tl.float32)
        next_down = tl.full((BLOCK_RUNS, RUN), -INF, tl.float32)
        for block in range(0, count, BLOCK_RUNS):
            x = _live_scores(scores, live, block, count, BLOCK_RUNS)[0]
            over += (x > pivot).to(tl.int32)
            next_up = tl.minimum(next_up, tl.where(x > pivot, x, INF))
            next_down = tl.maximum(next_down, tl.where(x > pivot, -INF, x))
        if tl.sum(over) >= k:
            low = tl.min(next_up)
        else:
            high = tl.max(next_down)
    return low


@triton.jit
def _allowed(
    scores: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    token: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    top_p: tl.tensor,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """1 if the token reaches the floor and likelier tokens hold less than top_p of the mass."""
    score = tl.load(scores + token)
    allowed = score >= floor
    if allowed & (top_p < 1) & (score < peak):
        mass = tl.zeros((BLOCK_RUNS, RUN), tl.float32)
        above = tl.zeros((BLOCK_RUNS, RUN), tl.float32)
        for block in range(0, count, BLOCK_RUNS):
            x = _live_scores(scores, live, block, count, BLOCK_RUNS)[0]
            chance = tl.where(x >= floor, tl.exp(x - peak), 0.0)
            mass += chance
            above += tl.where(x > score, chance, 0.0)
        allowed = tl.sum(above) < top_p * tl.sum(mass)
    return (allowed | (score >= peak)).to(tl.int32)


@triton.jit
def _live_scores(
    scores: tl.tensor, live: tl.tensor, block: tl.tensor, count: tl.tensor, BLOCK_RUNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = block + tl.arange(0, BLOCK_RUNS)[:, None]
    ids = tl.load(live + at, mask=at < count, other=0) * RUN + tl.arange(0, RUN)[None, :]
    return tl.load(scores + ids, mask=at < count, other=-INF), ids


@triton.jit
def highest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest value, and the lowest id that has it."""
    value = tl.max(values)
    return value, tl.min(tl.where(values == value, ids, 2**30))


@triton.jit
def _real(settings: tl.tensor, word: tl.constexpr) -> tl.tensor:
    return tl.load(settings + word).to(tl.float32, bitcast=True)


@triton.jit
def _filters(settings: tl.tensor) -> tl.tensor:
    cuts = (tl.load(settings + TOP_K) > 0) | (_real(settings, TOP_P) < 1)
    return (_real(settings, TEMPERATURE) > 0) & (cuts | (_real(settings, MIN_P) > 0))


@triton.jit
def _gumbel(settings: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low = tl.load(settings + SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(settings + SEED_HIGH).to(tl.uint32, bitcast=True)
    first = _mix(low ^ _mix(high + position.to(tl.uint32)))
    second = _mix(high ^ _mix(first + position.to(tl.uint32)))
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from the smallest u, where 1 - u would round them together.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3))), -tl.log(1 - u)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
