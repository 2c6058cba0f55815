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
    """`x @ a.T` in SPLITS partial sums, into `low` of (tiles, BLOCK_M, ROWS, SPLITS)."""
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
        lane = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        tl.store(low + (lane * ROWS + row[None, :]) * SPLITS + split, total, mask=token >= 0)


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
        n, r = column + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, _BLOCK_R)
        real, inside = token >= 0, n < stop
        lane = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        parts = (low + (lane * ROWS + module * RANK + r[None, :]) * SPLITS)[:, :, None]
        parts += tl.arange(0, SPLITS)[None, None, :]
        weights, sums = b + (slot * RANK + r[:, None]) * N + n, total + token * N + n
        adapted = (tl.where(rank > 0, token, -1) >= 0)[:, :, None]
        read = n < tl.where(rank > 0, stop, 0)
        up_parts, up_weights = parts + (ROWS - RANK) * SPLITS, weights + N // 2
        # All that a rank of one block needs is asked for before any of it is waited for.
        h, w = tl.load(parts, adapted, 0.0), tl.load(weights, read, 0.0)
        if GATE is not None:
            up_h, up_w = tl.load(up_parts, adapted, 0.0), tl.load(up_weights, read, 0.0)
            up = tl.load(sums + N // 2, real & inside)
        y = tl.load(sums, real & inside)
        y = _widen(y, h, w, parts, weights, adapted, read, rank, RANK, N)
        if GATE is None:
            tl.store(sums, y, mask=real & inside)
        else:
            up = _widen(up, up_h, up_w, up_parts, up_weights, adapted, read, rank, RANK, N)
            gated = gate(y.to(tl.float32), up.to(tl.float32), GATE)
            tl.store(out + token * (N // 2) + n, gated, mask=real & inside)


@triton.jit
def _widen(
    y: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    adapted: tl.tensor,
    read: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """`h` and `w` are the first block of the rank, at `parts` and `weights`."""
    change = _summed_dot(h, w)
    if RANK > _BLOCK_R:  # even a loop that never runs takes registers
        for block in range(1, tl.cdiv(rank, _BLOCK_R)):
            more_h = tl.load(parts + block * _BLOCK_R * h.shape[2], adapted, 0.0)
            more_w = tl.load(weights + block * _BLOCK_R * N, read, 0.0)
            change += _summed_dot(more_h, more_w)
    return y + (change * _UNBOOST).to(y.dtype)


@triton.jit
def _summed_dot(h: tl.tensor, w: tl.tensor) -> tl.tensor:
    return tl.dot(tl.sum(h.to(tl.float32), axis=2).to(w.dtype), w, input_precision="ieee")
