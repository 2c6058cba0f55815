"""Log-probabilities in one pass over the logits, with no sort and no stored softmax."""

import triton
import triton.language as tl

from redshard_kernels.gpu.noise import INF, LIMIT, highest


@triton.jit
def score_tokens(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    tokens: tl.tensor,
    tops: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """One program for each token. A lane owns every LANES-th id and keeps its best, so that after
    the likeliest token is taken only its lane has to be read again."""
    top = tl.load(tops + tl.program_id(0))
    if top < 0:
        return
    logits += tl.program_id(0).to(tl.int64) * logit_stride
    out += tl.program_id(0) * (2 + 2 * MOST)
    own = tl.load(logits + tl.maximum(tl.load(tokens + tl.program_id(0)), 0)).to(tl.float32)

    lane = tl.arange(0, LANES)
    best, best_ids = tl.full((LANES,), -INF, tl.float32), lane
    mass, above = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES):
        x = tl.load(logits + start + lane, mask=start + lane < VOCAB, other=-INF).to(tl.float32)
        fade = tl.exp(-tl.abs(x - tl.maximum(best, -LIMIT)))
        mass = tl.where(x > best, mass * fade + 1, mass + fade)
        above += (x > own).to(tl.int32)
        best, best_ids = tl.maximum(best, x), tl.where(x > best, start + lane, best_ids)
    peak = tl.max(best)
    log_mass = tl.log(tl.sum(mass * tl.exp(best - peak)))
    tl.store(out, (own - peak - log_mass).to(tl.int32, bitcast=True))
    tl.store(out + 1, tl.sum(above) + 1)

    for place in range(top):
        value, token = highest(best, best_ids)
        tl.store(out + 2 + place, token)
        tl.store(out + 2 + MOST + place, (value - peak - log_mass).to(tl.int32, bitcast=True))
        ids = token % LANES + tl.arange(0, BLOCK_DEPTH) * LANES
        rest = tl.load(logits + ids, mask=ids < VOCAB, other=-INF).to(tl.float32)
        untaken = (rest < value) | ((rest == value) & (ids > token))
        runner_up, its_id = highest(tl.where(untaken, rest, -INF), ids)
        mine = lane == token % LANES
        best, best_ids = tl.where(mine, runner_up, best), tl.where(mine, its_id, best_ids)
