"""The Gated DeltaNet's rule for prompts, a chunk of tokens at a time, as in the twin.

Chunks must follow each other through the memory. So all that does not depend on it is worked out
first, for all chunks at once, and only five products for each are left in that chain.
"""

import triton
import triton.language as tl

from redshard_kernels.gpu.delta_tokens import prompt_entries, read_controls, read_entry, unit


@triton.jit(do_not_specialize=["used"])
def solve_chunks(
    mixed: tl.tensor,
    controls: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    logs: tl.tensor,
    entries: tl.tensor,
    used: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Gives each token its query and key as `units`, the chunk's fading so far in `logs`, and two
    rows of `weights`: of the chunk's errors in its correction, and of corrections in its output."""
    size: tl.constexpr = 1 << LEVELS
    head, sharers, depth = tl.program_id(0), tl.num_programs(1), tl.arange(0, BLOCK_K)[None, :]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    key = head // (HEADS // KEY_HEADS) * K + depth
    begin, end = prompt_entries(entries, used)
    for index in range(begin, end):
        first, count = tl.load(entries + index * 4 + 1), tl.load(entries + index * 4 + 2)
        own = (tl.program_id(1) + index) % sharers * size
        for block in range(own, tl.where(count > 1, count, 0), sharers * size):
            at = block + tl.arange(0, size)
            token, real = (first + tl.minimum(at, count - 1)).to(tl.int64), (at < count)[:, None]
            control = controls + token * 2 * HEADS + head
            strength, log = read_controls(control, log_rates + head, step_biases + head, HEADS)
            log = tl.cumsum(log)
            tl.store(logs + token * HEADS + head, log, mask=at < count)
            between = tl.exp(tl.where(i >= j, log[:, None] - log[None, :], -float("inf")))

            query = mixed + token[:, None] * (2 * KEY_HEADS * K + HEADS * V) + key
            q = unit(tl.load(query, mask=real & (depth < K), other=0.0), 1)
            k = unit(tl.load(query + KEY_HEADS * K, mask=real & (depth < K), other=0.0), 1)
            q, k = q.to(units.dtype.element_ty), k.to(units.dtype.element_ty)
            if head % (HEADS // KEY_HEADS) == 0:
                to = units + token[:, None] * 2 * KEY_HEADS * K + key
                tl.store(to, q, mask=real & (depth < K))
                tl.store(to + KEY_HEADS * K, k, mask=real & (depth < K))

            row = weights + (token[:, None] * HEADS + head) * 2 * size + j
            tl.store(row + size, between * _dot(q, tl.trans(k), k), mask=real)
            overlaps = tl.where(i > j, strength[:, None] * between * _dot(k, tl.trans(k), k), 0.0)
            tl.store(row, _inverse(overlaps, LEVELS, PRECISION) * strength[None, :], mask=real)


@triton.jit
def _inverse(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, in blocks that double in size."""
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        corner = tl.dot(inverse, corner, input_precision=PRECISION)
        inverse -= tl.dot(corner, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["used"])
def advance_chunks(
    mixed: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    used: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A program has some columns of one head's memory, and some of the prompts."""
    width: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    head, depth, lane = tl.program_id(1), tl.arange(0, BLOCK_K), tl.arange(0, SIZE)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key = head // (HEADS // KEY_HEADS) * K + depth[None, :]
    kept = (depth[:, None] < K) & (column < V)
    begin, end = prompt_entries(entries, used)
    for index in range(begin + tl.program_id(2), end, tl.num_programs(2)):
        count = tl.load(entries + index * 4 + 2)
        if count > 1:
            first, slot, start = read_entry(entries + index * 4, positions, slots, row_stride)
            held = states + slot * state_stride + HISTORY + (head * K + depth[:, None]) * V + column
            memory = tl.load(held, mask=kept & (depth[:, None] < K * start), other=0.0)
            fading = logs + first * HEADS + head
            values = mixed + first * width + 2 * KEY_HEADS * K + head * V + column
            log, last, ahead = _fetch(fading, values, column < V, 0, count, HEADS, width, SIZE)
            for block in range(0, count, SIZE):
                token, real = (first + block + lane)[:, None], (block + lane < count)[:, None]
                faded, left = tl.exp(log)[:, None], tl.exp(last - log)[:, None]
                remaining, v = tl.exp(last), ahead
                # A chunk ahead, as Triton pipelines only loads that feed a matrix unit.
                log, last, ahead = _fetch(
                    fading, values, column < V, block + SIZE, count, HEADS, width, SIZE
                )
                query, inside = units + token * 2 * KEY_HEADS * K + key, real & (depth[None, :] < K)
                q, k = tl.load(query, inside, 0.0), tl.load(query + KEY_HEADS * K, inside, 0.0)
                row = weights + (token * HEADS + head) * 2 * SIZE + lane[None, :]
                solving, reading = tl.load(row, real, 0.0), tl.load(row + SIZE, real, 0.0)

                corrections = _dot(solving, v - faded * _dot(k, memory, k), k)
                read = faded * _dot(q, memory, k) + _dot(reading, corrections, k)
                memory = memory * remaining + _dot(tl.trans(k), corrections * left, k)
                to = out + (token * HEADS + head) * V + column
                tl.store(to, read * K**-0.5, mask=real & (column < V))
            tl.store(held, memory, mask=kept)


@triton.jit
def _fetch(
    logs: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    block: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's logs, the last of them, and its values. A prompt's last token fills it up."""
    last = tl.minimum(block + SIZE, count) - 1
    at = tl.minimum(block + tl.arange(0, SIZE), last)
    v = tl.load(values + at[:, None].to(tl.int64) * WIDTH, mask=inside, other=0.0)
    return tl.load(logs + at * HEADS), tl.load(logs + last * HEADS), v


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="ieee")
