"""An adapter's two thin products, for all the adapters of a step at once.

A program takes one tile of tokens that have the same adapter. There is too little arithmetic to
matter, so the aim is many short programs, and few loads that wait for other loads.
"""

import triton
import triton.language as tl

from redshard_kernels import lora
from redshard_kernels.gpu.pointwise import gate

_HEADER = tl.constexpr(lora.HEADER)
_BLOCK_R = tl.constexpr(lora.RANK_BLOCK)
_UNBOOST = tl.constexpr(1 / lora.BOOST)


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, ...]:
    row = tiles + tile * (_HEADER + BLOCK_M)
    token = tl.load(row + _HEADER + tl.arange(0, BLOCK_M))[:, None]
    return tl.load(row).to(tl.int64), tl.load(row + 1), token.to(tl.int64)


@triton.jit
def lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`x @ a.T` in SPLITS partial sums, into `low` of (tiles, SPLITS, BLOCK_M, ROWS)."""
    first, split, tile = tl.program_id(0) * _BLOCK_R, tl.program_id(1), tl.program_id(2)
    slot, rank, token = _read_tile(tiles, tile, BLOCK_M)
    if first % RANK < rank:
        row = first + tl.arange(0, _BLOCK_R)
        share: tl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
        total = tl.zeros((BLOCK_M, _BLOCK_R), tl.float32)
        for start in range(0, share, BLOCK_K):
            k = split * share + start + tl.arange(0, BLOCK_K)[None, :]
            inside = (k < K) | (share * SPLITS == K)
            own = tl.load(x + token * K + k, mask=inside & (token >= 0), other=0.0)
            weights = tl.load(a + (slot * ROWS + row[:, None]) * K + k, mask=inside, other=0.0)
            total = tl.dot(own, tl.trans(weights), total, input_precision="ieee")
        lane = (tile * SPLITS + split) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        tl.store(low + lane * ROWS + row[None, :], total, mask=token >= 0)


@triton.jit
def lora_expand(
    low: tl.tensor,
    b: tl.tensor,
    tiles: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    SIZES: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds `low @ b` to `total`, or with a GATE, writes the activation of that sum to `out`.

    No block of columns crosses from one of SIZES to the next. A gate's SIZES is one half.
    """
    tile, column, module, stop = tl.program_id(1), tl.program_id(0) * BLOCK_N, 0, SIZES[0]
    for index in tl.static_range(1, len(SIZES)):
        later = column >= stop
        column -= tl.where(later, -SIZES[index - 1] & (BLOCK_N - 1), 0)
        module += tl.where(later, 1, 0)
        stop += tl.where(later, SIZES[index], 0)
    slot, rank, token = _read_tile(tiles, tile, BLOCK_M)
    if rank >= (1 if GATE is None else 0):
        n = column + tl.arange(0, BLOCK_N)[None, :]
        real, inside = token >= 0, n < stop
        sums = total + token * N + n
        y = tl.load(sums, mask=real & inside)  # these come first, to overlap the product
        if GATE is not None:
            up = tl.load(sums + N // 2, mask=real & inside)
        change = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up_change = change
        lanes = low + (tile * SPLITS * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]) * ROWS
        for start in range(0, rank, _BLOCK_R):
            r = tl.multiple_of(start, _BLOCK_R) + tl.arange(0, _BLOCK_R)
            parts, weights = lanes + r[None, :], b + (slot * RANK + r[:, None]) * N + n
            own = parts + module * RANK
            change = _widen(own, real, weights, inside, change, SPLITS, BLOCK_M * ROWS)
            if GATE is not None:
                own, weights = parts + ROWS - RANK, weights + N // 2
                up_change = _widen(own, real, weights, inside, up_change, SPLITS, BLOCK_M * ROWS)
        y += (change * _UNBOOST).to(y.dtype)
        if GATE is None:
            tl.store(sums, y, mask=real & inside)
        else:
            up += (up_change * _UNBOOST).to(up.dtype)
            gated = gate(y.to(tl.float32), up.to(tl.float32), GATE)
            tl.store(out + token * (N // 2) + n, gated, mask=real & inside)


@triton.jit
def _widen(
    parts: tl.tensor,
    real: tl.tensor,
    weights: tl.tensor,
    inside: tl.tensor,
    total: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    b = tl.load(weights, mask=inside, other=0.0)
    low = tl.load(parts, mask=real, other=0.0)
    for split in tl.static_range(1, SPLITS):
        low += tl.load(parts + split * STRIDE, mask=real, other=0.0)
    return tl.dot(low.to(b.dtype), b, total, input_precision="ieee")
