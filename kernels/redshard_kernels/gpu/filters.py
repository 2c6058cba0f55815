"""Top-k, top-p and min-p, applied after the draw.

A winner that is not allowed is drawn again among the tokens that score higher. The allowed tokens
always remain among those and the noise does not change, so this ends on the best allowed token,
just as filtering first would.
"""

import triton
import triton.language as tl

from redshard_kernels import rows
from redshard_kernels.gpu.noise import INF, LIMIT, gumbel, highest, real

TEMPERATURE, TOP_P = tl.constexpr(rows.TEMPERATURE), tl.constexpr(rows.TOP_P)
MIN_P, TOP_K = tl.constexpr(rows.MIN_P), tl.constexpr(rows.TOP_K)
RUN = tl.constexpr(128)
"""Scores are kept in runs, each with its maximum, so that a pass can skip runs that are too low."""


@triton.jit
def filters(settings: tl.tensor) -> tl.tensor:
    cuts = (tl.load(settings + TOP_K) > 0) | (real(settings, TOP_P) < 1)
    return (real(settings, TEMPERATURE) > 0) & (cuts | (real(settings, MIN_P) > 0))


@triton.jit
def draw_allowed(
    token: tl.tensor,
    settings: tl.tensor,
    position: tl.tensor,
    scores: tl.tensor,
    tops: tl.tensor,
    run: tl.tensor,
    live: tl.tensor,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, peak = tl.load(settings + TOP_K), real(settings, TOP_P), tl.max(tops)
    floor = tl.full((), -LIMIT, tl.float32)
    if real(settings, MIN_P) > 0:
        floor = peak + tl.log(real(settings, MIN_P))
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
            x = tl.where((x > rejected) & (x >= floor), x + gumbel(settings, position, ids), -INF)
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
