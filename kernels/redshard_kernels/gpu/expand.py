"""Beside the quantised product: a matrix's weights as floats, and its inputs put in order."""

import triton
import triton.language as tl

from redshard_kernels.gpu.codes import weight_tile
from redshard_kernels.gpu.lone_sums import norm_scale


@triton.jit(do_not_specialize=["count"])
def expand_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    n, step = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(0)
    w = weight_tile(
        weight, scales, zeros, tl.minimum(n, count - 1), step, out.dtype.element_ty, K, CODE, GROUP,
        BLOCK_K, K % BLOCK_K == 0,
    )  # fmt: skip
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + n.to(tl.int64)[:, None] * K + k, w, mask=(n[:, None] < count) & (k < K))


@triton.jit
def reorder_inputs(
    x: tl.tensor,
    order: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`x[:, order]`, with `x` normed if there is a `gain`.

    Scattered loads would each take a whole sector, so a row is shuffled in shared memory.
    """
    token = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    source, value = (
        tl.load(order + k, mask=k < K, other=0),
        tl.zeros((BLOCK_K,), x.dtype.element_ty),
    )
    if gain is not None:
        shrink = norm_scale(x + token * WIDTH, eps, WIDTH)
    for start in tl.static_range(0, WIDTH, SEGMENT):
        column = start + tl.arange(0, SEGMENT)
        row = tl.load(x + token * WIDTH + column, mask=column < WIDTH, other=0.0)
        if gain is not None:
            gains = tl.load(gain + column, mask=column < WIDTH, other=0.0)
            row = (row.to(tl.float32) * shrink * gains).to(row.dtype)
        value = tl.where(source >= start, tl.gather(row, source % SEGMENT, 0), value)
    tl.store(out + token * K + k, value, mask=k < K)
