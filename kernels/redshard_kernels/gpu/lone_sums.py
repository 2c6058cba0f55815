"""The inner loops of `row_sums` for one token, which need no matrix unit."""

import triton
import triton.language as tl

from redshard_kernels.gpu import codes
from redshard_kernels.gpu.codes import code_bias, code_bits, exponent_bits

RAISED = tl.constexpr(80)
"""Inputs are multiplied by 2 to this power, so that their products with tiny floats are normal."""


@triton.constexpr_function
def _unit(code: str) -> float:
    """How much too small those products are."""
    return float(2 ** ((127 - code_bias(code) if exponent_bits(code) else 149) - RAISED.value))


@triton.constexpr_function
def _covering(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def load_inputs(
    token: tl.tensor, gain: tl.tensor, k: tl.tensor, inside: tl.tensor, squares: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    a = tl.load(token + k, mask=inside, other=0.0).to(tl.float32)
    if gain is not None:
        squares += a * a
        a *= tl.load(gain + k, mask=inside, other=0.0).to(tl.float32)
    return a, squares


@triton.jit
def shrinkage(squares: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(tl.sum(squares, axis=1)) / K + eps)


@triton.jit
def norm_scale(token: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, _covering(K))[None, :]
    a = tl.load(token + k, mask=k < K, other=0.0).to(tl.float32)
    return shrinkage(a * a, eps, K)


@triton.jit
def lone_dense(
    token: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    rows = weight + n.to(tl.int64)[:, None] * K
    total, squares = tl.zeros((n.shape[0], BLOCK_K), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inside = (k < K) | (K % BLOCK_K == 0)
        w = tl.load(rows + k, mask=inside, other=0.0, eviction_policy="evict_first")
        a, squares = load_inputs(token, gain, k, inside, squares)
        total += w.to(tl.float32) * a
    y = tl.sum(total, axis=1)[None, :]
    return y if gain is None else y * shrinkage(squares, eps, K)


@triton.jit
def lone_quantised(
    token: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Each lane takes half a run of every row. Scales and zeros are applied to its sums."""
    rows: tl.constexpr = n.shape[0]
    run: tl.constexpr = 256 // code_bits(CODE)
    lanes: tl.constexpr = BLOCK_K // run * 2
    span: tl.constexpr = min(run, GROUP)
    even: tl.constexpr = K % BLOCK_K == 0
    lane = tl.arange(0, lanes)[:, None]
    own = lane // 2 * run + lane % 2 * 8 + tl.arange(0, 8)[None, :]
    # A flat load is laid out like the words. Triton would spread a square one over the rows.
    flat_n = tl.reshape(tl.broadcast_to(n[:, None], (rows, lanes)), (rows * lanes,))
    flat_run = tl.arange(0, rows * lanes) % lanes // 2 * run
    total, squares = tl.zeros((rows, lanes), tl.float32), tl.zeros((lanes, 8), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        words = codes.load_words(weight, n, step, K, CODE, BLOCK_K, even)
        words = tl.reshape(words, (rows, lanes, 4))
        for start in tl.static_range(0, run, span):
            group = (step * BLOCK_K + flat_run + start) // GROUP
            scale, zero = codes.load_groups(scales, zeros, flat_n, group, K, GROUP, even)
            scale, zero, offset = codes.read_groups(scale, zero, scales, zeros, CODE)
            sums, inputs = tl.zeros((rows, lanes, 4), tl.float32), tl.zeros((lanes, 4), tl.float32)
            for plane in tl.static_range(start // 16, (start + span) // 16):
                k = step * BLOCK_K + own + 16 * plane
                a, squares = load_inputs(token, gain, k, (k < K) | even, squares)
                low, high = tl.split(tl.reshape(a, (lanes, 4, 2)))
                sums += _times(words, low, plane * code_bits(CODE), CODE)
                sums += _times(words, high, plane * code_bits(CODE) + 16, CODE)
                inputs += low + high
            part, summed = tl.sum(sums, axis=2), tl.sum(inputs, axis=1)[None, :] * (1 / _unit(CODE))
            if not exponent_bits(CODE):
                part -= tl.reshape(zero, (rows, lanes)) * summed
            total += tl.reshape(scale, (rows, lanes)) * part
            if zeros is not None and zeros.dtype.element_ty != tl.int16:
                total -= tl.reshape(offset, (rows, lanes)) * summed
    y = tl.sum(total, axis=1)[None, :] * _unit(CODE)
    return y if gain is None else y * shrinkage(squares, eps, K)


@triton.jit
def _times(words: tl.tensor, a: tl.tensor, BIT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """The codes that start at BIT, times `a`, over `_unit`."""
    bits: tl.constexpr = code_bits(CODE)
    if exponent_bits(CODE):
        top = (words << 32 - bits - BIT).to(tl.int32, bitcast=True)
        spread = (top >> 8 - exponent_bits(CODE)).to(tl.uint32, bitcast=True)
        tiny = spread & (1 << 31 | (1 << bits - 1) - 1 << 24 + exponent_bits(CODE) - bits)
        a *= 2.0**RAISED
    else:  # a float32 is linear in its lowest 24 bits, so most codes need no shift
        shift: tl.constexpr = BIT if BIT + bits > 24 else 0
        tiny = words >> shift & (1 << bits) - 1 << BIT - shift
        a *= 2.0 ** (RAISED - BIT + shift)
    return tiny.to(tl.float32, bitcast=True) * a[None, :, :]
