"""Sends tokens to experts and gathers the results, with no atomics and no word to the host."""

import triton
import triton.language as tl


@triton.jit
def choose_experts(
    logits: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a token."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logit = tl.load(logits + token * COUNT + expert, mask=expert < COUNT, other=-float("inf"))
    logit = logit.to(tl.float32)
    merit = tl.where(logit == logit, logit, -float("inf"))  # padding may be NaN
    weight = tl.exp(logit - tl.max(merit))
    place = tl.full((BLOCK,), CHOSEN, tl.int32)
    for turn in tl.static_range(CHOSEN):
        left = place == CHOSEN
        best = tl.max(tl.where(left, merit, -float("inf")))
        place = tl.where(
            expert == tl.min(tl.where(left & (merit == best), expert, BLOCK)), turn, place
        )
    chosen = place < CHOSEN
    total = tl.sum(tl.where(chosen, weight, 0.0) if NORMALISED else weight)
    tl.store(experts + token * CHOSEN + place, expert, mask=chosen)
    tl.store(shares + token * CHOSEN + place, weight / total, mask=chosen)


@triton.jit(do_not_specialize=["tokens"])
def group_visits(
    experts: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    used: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program an expert, which lists its visits. A token visits it once at most.

    Padding makes no visits, or a small step would read experts that no request has chosen.
    """
    expert, size = tl.program_id(0), 0
    visits = (tokens if used is None else tl.load(used)) * CHOSEN
    for start in range(0, tokens * CHOSEN, BLOCK):
        visit = start + tl.arange(0, BLOCK)
        own = tl.load(experts + visit, mask=visit < tokens * CHOSEN, other=-1) == expert
        own &= visit < visits
        place = size + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(members + expert * tokens + place, visit, mask=own)
        size += tl.sum(own.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit
def add_visits(
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = tl.load(residual + token * WIDTH + column, mask=inside).to(tl.float32)
    for turn in tl.static_range(CHOSEN):
        visit = token * CHOSEN + turn
        result = tl.load(results + visit * WIDTH + column, mask=inside)
        total += tl.load(shares + visit) * result.to(tl.float32)
    tl.store(residual + token * WIDTH + column, total, mask=inside)
