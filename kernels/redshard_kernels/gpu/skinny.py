"""A matrix product for a few tokens, with the work on either side of it fused in.

With few tokens a product takes as long as reading its weights, and a launch of its own for a norm
or an activation would cost a tenth of that.
"""

import triton
import triton.language as tl

from redshard_kernels.gpu.pointwise import gate, rotate_and_store


@triton.jit(do_not_specialize=["count"])
def skinny_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    THEN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`x @ weight.T`, with `x` normed if there is a `gain`. THEN is store, add, rope or a gate.

    Gating and RoPE each combine two outputs that lie `half` apart, so for those a block takes its
    weight rows in such pairs.
    """
    token = tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    paired: tl.constexpr = THEN != "store" and THEN != "add"
    half: tl.constexpr = SIZE // 2 if THEN == "rope" else N // 2
    inside = n < N
    if paired:
        n = n // 2 // half * 2 * half + n // 2 % half + n % 2 * half
    n = tl.where(inside, n, 0)
    mask = (token < count) & inside[None, :]
    if THEN == "add":  # these loads come first, so that they overlap the product
        residual = tl.load(out + token * N + n[None, :], mask=mask)
    if THEN == "rope":
        angles = rope + tl.load(positions + token, mask=token < count, other=0).to(tl.int64) * SIZE
        slot = tl.load(slots + token, mask=token < count, other=0)

    rows = weight + n.to(tl.int64)[:, None] * K
    y = _product(x + token * K, token < count, rows, gain, eps, K, BLOCK_M, BLOCK_N, BLOCK_K)
    if bias is not None:
        y += tl.load(bias + n)[None, :].to(tl.float32)

    if paired:
        a, b = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        pair = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        paired_mask = (token < count) & (pair < N // 2)
        if THEN != "rope":
            tl.store(out + token * half + pair, gate(a, b, THEN), mask=paired_mask)
        else:
            rotate_and_store(
                a, b, token, pair // half, pair % half, paired_mask, angles, slot, out, keys,
                values, N // SIZE - 2 * KV_HEADS, KV_HEADS, SIZE, PAGE,
            )  # fmt: skip
    else:
        if THEN == "add":
            y += residual.to(tl.float32)
        column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out + token.to(tl.int64) * N + column, y, mask=mask)


@triton.jit
def _product(
    tokens: tl.tensor,
    real: tl.tensor,
    rows: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The norm's scale is the same across a token, so it is applied once, after the sum."""
    total = tl.zeros((BLOCK_N, BLOCK_K) if BLOCK_M == 1 else (BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inside = (k < K) | (K % BLOCK_K == 0)
        w = tl.load(rows + k, mask=inside, other=0.0, eviction_policy="evict_first")
        a = tl.load(tokens + k, mask=inside & (real | (BLOCK_M == 1)), other=0.0)
        if gain is not None:
            a = a.to(tl.float32)
            squares += a * a
            a *= tl.load(gain + k, mask=inside, other=0.0).to(tl.float32)
        if BLOCK_M == 1:
            total += w.to(tl.float32) * a.to(tl.float32)
        else:
            total = tl.dot(a.to(w.dtype), tl.trans(w), total, input_precision="ieee")
    if BLOCK_M == 1:
        total = tl.sum(total, axis=1)[None, :]
    if gain is not None:
        total *= tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / K + eps)
    return total
