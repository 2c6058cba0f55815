"""A matrix product for a few tokens, with the work on either side of it fused in.

With few tokens a product takes as long as reading its weights, and a launch of its own for a norm
or an activation would cost a tenth of that.
"""

import triton
import triton.language as tl

from redshard_kernels.gpu.packed_sums import packed_sums
from redshard_kernels.gpu.pointwise import gate, rotate_and_store
from redshard_kernels.gpu.sums import row_sums


@triton.jit(do_not_specialize=["count", "lists"])
def skinny_product(
    x: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    exceptions: tl.tensor,
    lists: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    THEN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    REPEATS: tl.constexpr,
) -> None:
    """`x @ weight.T`, with `x` normed if there is a `gain`. THEN is store, add, rope or a gate.

    Gating and RoPE each combine two outputs that lie `half` apart, so for those a block takes its
    weight rows in such pairs.
    """
    token = tl.arange(0, BLOCK_M)[:, None]
    # On Hopper the sum delays a dense tile's loads, by up to a tenth.
    if REPEATS or (CODE != "dense" and CODE != "packed"):
        token += tl.program_id(1) * BLOCK_M
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    paired: tl.constexpr = THEN != "store" and THEN != "add"
    half: tl.constexpr = SIZE // 2 if THEN == "rope" else N // 2
    inside = n < N
    if paired:
        n = n // 2 // half * 2 * half + n // 2 % half + n % 2 * half
    n = tl.where(inside, n, 0)
    mask = (token < count) & inside[None, :]
    early: tl.constexpr = BLOCK_M * BLOCK_N <= 4096  # in a larger tile it would crowd the registers
    if THEN == "add" and early:  # these loads come first, so that they overlap the product
        residual = tl.load(out + token * N + n[None, :], mask=mask)
    if THEN == "rope":
        angles = rope + tl.load(positions + token, mask=token < count, other=0).to(tl.int64) * SIZE
        slot = tl.load(slots + token, mask=token < count, other=0)

    # In a tall tile, reading the last token again costs less than a mask.
    source = tl.minimum(token, count - 1) if BLOCK_M > 64 else token
    tokens, real = x + source * K, (token < count) | (BLOCK_M > 64)
    share = tl.program_id(2) if SPLITS > 1 else 0
    if CODE == "packed":
        y = packed_sums(
            tokens, real, n, weight, scales, exceptions, lists, gain, eps, K, BLOCK_K, SLICES,
            SPLITS, share,
        )  # fmt: skip
    else:
        y = row_sums(
            tokens, real, n, weight, scales, zeros, gain, eps, K, CODE, GROUP, BLOCK_K, SLICES,
            SPLITS, share,
        )  # fmt: skip
    if SPLITS > 1:  # a tile's last program to finish adds up the parts, always in the same order
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        cell = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        first = parts + tile.to(tl.int64) * (SPLITS * BLOCK_M * BLOCK_N) + cell
        tl.store(first + tl.program_id(2) * (BLOCK_M * BLOCK_N), y, mask=token < count)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        y = tl.zeros_like(y)
        for split in tl.static_range(SPLITS):
            part = first + split * BLOCK_M * BLOCK_N
            y += tl.load(part, mask=token < count, other=0.0, cache_modifier=".cg")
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
        column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        target = out + token.to(tl.int64) * N + column
        if THEN == "add":
            y += (residual if early else tl.load(target, mask=mask)).to(tl.float32)
        tl.store(target, y, mask=mask)
