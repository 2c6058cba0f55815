"""Products with the experts that tokens have chosen. An expert is N rows of one stacked matrix."""

import triton
import triton.language as tl

from redshard_kernels.gpu.pointwise import gate
from redshard_kernels.gpu.sums import row_sums


@triton.jit(do_not_specialize=["tokens"])
def visit_experts(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    GATE: tl.constexpr,
    COUNT: tl.constexpr,
    REPEATS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Writes a row for each visit. Each row of `x` serves REPEATS visits.

    The grid has room for any routing, and the programs that this one does not need return.
    """
    gated: tl.constexpr = GATE is not None
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program, lane = tl.program_id(0), tl.arange(0, BLOCK_M)[:, None]
    if BLOCK_M == 1:
        expert, block = tl.load(experts + program // across), program % across
        visit, real = program // across + lane, lane == 0
    else:
        each = tl.arange(0, BLOCK_COUNT)
        spans = tl.cdiv(tl.load(sizes + each, mask=each < COUNT, other=0), BLOCK_M) * across
        before = tl.cumsum(spans, 0) <= program
        expert = tl.sum(before.to(tl.int32))
        if expert >= COUNT:
            return
        own, size = program - tl.sum(tl.where(before, spans, 0)), tl.load(sizes + expert)
        # Programs that run together share weights, which are then read from memory once.
        block, place = own // tl.cdiv(size, BLOCK_M), own % tl.cdiv(size, BLOCK_M) * BLOCK_M + lane
        real = place < size
        visit = tl.load(members + expert * tokens + place, mask=real, other=0)

    visit, column = visit.to(tl.int64), block * BLOCK_N + tl.arange(0, BLOCK_N)
    n = column // 2 + column % 2 * (N // 2) if gated else column
    n = expert * N + tl.where(column < N, n, 0)
    source = x + visit // REPEATS * K
    y = row_sums(source, real, n, weight, scales, zeros, gain, eps, K, CODE, GROUP, BLOCK_K, SLICES)
    if bias is not None:
        y += tl.load(bias + n)[None, :].to(tl.float32)
    width: tl.constexpr = N // 2 if gated else N
    if gated:
        a, b = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        y, column = gate(a, b, GATE), block * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    tl.store(out + visit * width + column[None, :], y, mask=real & (column < width)[None, :])
