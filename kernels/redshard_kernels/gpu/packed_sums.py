"""The inner loops of a product with a `Packed` matrix.

They sum codes, which are the weights over a power of two, and apply that power to the sums.
"""

import triton
import triton.language as tl

from redshard_kernels import packed
from redshard_kernels.gpu import codes
from redshard_kernels.gpu.lone_sums import RAISED, load_inputs, shrinkage
from redshard_kernels.gpu.sums import awaited

_RUN, _QUARTER = tl.constexpr(packed.RUN), tl.constexpr(packed.RUN // 4)
_WORDS = tl.constexpr(packed.RUN // 8)
"""In a quarter."""
_LISTED = tl.constexpr(packed.LISTED)
_LIFT = tl.constexpr(112)
"""Codes times 2 to this power are near 1, so a matrix unit's products do not underflow."""


@triton.jit
def packed_sums(
    tokens: tl.tensor,
    real: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    exceptions: tl.tensor,
    lists: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    split: tl.tensor,
) -> tl.tensor:
    """As `row_sums`. Each row has `lists` times LISTED exceptions, which the first split adds."""
    each: tl.constexpr = max(1, min(_LISTED, 16384 // (tokens.shape[0] * n.shape[0])))
    at = exceptions + (n * lists * _LISTED)[:, None] + tl.arange(0, each)[None, :]
    listed, scale = tl.load(at) * (split == 0), tl.load(scales + n)[None, :]
    if tokens.shape[0] == 1:
        y, squares = _lone(tokens, n, weight, gain, K, BLOCK_K)
        y *= scale * 2.0**-RAISED
    else:
        y = _tiled(tokens, real, n, weight, K, SLICES, SPLITS, split) * (scale * 2.0**-_LIFT)
    y += _exceptions(tokens, real, gain, listed)
    for start in range(each, tl.where(split == 0, lists * _LISTED, 0), each):
        y += _exceptions(tokens, real, gain, tl.load(at + start))
    if gain is not None:
        y *= shrinkage(squares, eps, K)
    return y


@triton.jit
def _exceptions(
    tokens: tl.tensor, real: tl.tensor, gain: tl.tensor, listed: tl.tensor
) -> tl.tensor:
    column, value = listed & 0xFFFF, (listed >> 16 << 16).to(tl.float32, bitcast=True)
    if gain is not None:
        value *= tl.load(gain + column).to(tl.float32)
    mask = real[:, :, None] & (listed != 0)[None, :, :]
    a = tl.load(tokens[:, :, None] + column[None, :, :], mask=mask, other=0.0)
    return tl.sum(a.to(tl.float32) * value[None, :, :], axis=2)


@triton.jit
def _quarters(
    weight: tl.tensor,
    n: tl.tensor,
    run: tl.tensor,
    word: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The pairs of codes at `word` in each quarter of a run."""
    runs: tl.constexpr = (K + _RUN - 1) // _RUN
    at = weight.to(tl.pointer_type(tl.uint32)) + n.to(tl.int64) * (runs * 3 * _WORDS)
    word += run * (3 * _WORDS)
    at, inside = at + word, (word < runs * 3 * _WORDS) | EVEN
    low = tl.load(at, mask=inside, other=0, eviction_policy="evict_first")
    middle = tl.load(at + _WORDS, mask=inside, other=0, eviction_policy="evict_first")
    high = tl.load(at + 2 * _WORDS, mask=inside, other=0, eviction_policy="evict_first")
    last = low >> 11 & 0x000F000F | middle >> 7 & 0x00F000F0
    last |= high >> 3 & 0x07000700 | high << 1 & 0x80008000
    return low & 0x87FF87FF, middle & 0x87FF87FF, high & 0x87FF87FF, last


@triton.jit
def _lone(
    token: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums, and the token's squares."""
    width: tl.constexpr = BLOCK_K // 4
    even: tl.constexpr = K % BLOCK_K == 0
    word, column = tl.arange(0, width // 2)[None, :], tl.arange(0, width)[None, :]
    total, squares = tl.zeros((n.shape[0], width), tl.float32), tl.zeros((1, width), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        run = step * (BLOCK_K // _RUN) + word // _WORDS
        quarters = _quarters(weight, n[:, None], run, word % _WORDS, K, even)
        for quarter in tl.static_range(4):
            k = step * BLOCK_K + column // _QUARTER * _RUN + column % _QUARTER + quarter * _QUARTER
            a, squares = load_inputs(token, gain, k, (k < K) | even, squares)
            tiny = tl.reshape(codes.halves(quarters[quarter], tl.float32), total.shape)
            total += tiny * (a * 2.0**RAISED)
    return tl.sum(total, axis=1)[None, :], squares


@triton.jit
def _tiled(
    tokens: tl.tensor,
    real: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    split: tl.tensor,
) -> tl.tensor:
    """A step takes one run, or one for each slice along a new first dimension."""
    dtype: tl.constexpr = tokens.dtype.element_ty
    steps: tl.constexpr = (K + _RUN * SLICES * SPLITS - 1) // (_RUN * SLICES * SPLITS)
    even: tl.constexpr = _RUN * SLICES * SPLITS * steps == K
    n, own = n[:, None], tl.arange(0, SLICES)[:, None]
    total = tl.zeros((n.shape[0], tokens.shape[0]), tl.float32)
    if SLICES > 1:
        own, total = own[:, :, None], tl.zeros((SLICES, n.shape[0], tokens.shape[0]), tl.float32)
    for index in range(steps):
        run = (split * steps + index) * SLICES + own
        quarters = _quarters(weight, n, run, tl.arange(0, _WORDS), K, even)
        for quarter in tl.static_range(4):
            k = run * _RUN + quarter * _QUARTER + tl.arange(0, _QUARTER)
            a = tl.load(tokens + k, mask=((k < K) | even) & real, other=0.0)
            # With a row's own power in place of a constant, Triton would go through shared memory.
            w = codes.halves(quarters[quarter], dtype)
            w = codes.narrow(w * tl.full(w.shape, 2.0**_LIFT, tl.float32).to(w.dtype), dtype, True)
            if SLICES > 1:
                w, a = tl.reshape(w, (SLICES, n.shape[0], _QUARTER)), tl.permute(a, (0, 2, 1))
            else:
                w, a = tl.reshape(w, (n.shape[0], _QUARTER)), tl.trans(a)
            total = tl.dot(w, a, total, input_precision="ieee")
        total = awaited(total)
    if SLICES > 1:
        total = tl.sum(total, axis=0)
    return tl.trans(total)
