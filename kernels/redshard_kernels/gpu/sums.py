"""The inner loop of a product: some rows of a matrix, dense or quantised, times some tokens."""

import triton
import triton.language as tl

from redshard_kernels.gpu import codes
from redshard_kernels.gpu.codes import code_bias, code_bits, exponent_bits, shortfall

_RAISED = tl.constexpr(80)
"""Inputs are multiplied by 2 to this power, so that their products with tiny floats are normal."""


@triton.jit
def row_sums(
    tokens: tl.tensor,
    real: tl.tensor,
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
    SLICES: tl.constexpr = 1,
    SPLITS: tl.constexpr = 1,
    split: tl.tensor = 0,
    STAGES: tl.constexpr = 1,
) -> tl.tensor:
    """float32 (tokens, rows), from a column of pointers to `tokens`, its mask, and rows `n`.

    Only part `split` of the inputs is summed. A lone token is normed if there is a `gain`: the
    norm's scale is the same across it, so it is applied once, after the sum.
    """
    count: tl.constexpr = tokens.shape[0]
    rows: tl.constexpr = n.shape[0]
    dtype: tl.constexpr = tokens.dtype.element_ty
    steps: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    even: tl.constexpr = K % (BLOCK_K * SPLITS) == 0
    if SLICES > 1:
        total = sliced_sums(
            tokens,
            real,
            n,
            weight,
            scales,
            zeros,
            gain,
            eps,
            split * steps,
            steps,
            K,
            CODE,
            GROUP,
            BLOCK_K,
            SLICES,
            even,
        )
    else:
        if count == 1:
            lanes: tl.constexpr = BLOCK_K if CODE == "dense" else BLOCK_K * code_bits(CODE) // 128
            total = tl.zeros((rows, lanes), tl.float32)
            squares = tl.zeros((1, lanes) if CODE == "dense" else (lanes, 8), tl.float32)
        else:
            total = tl.zeros((count, rows) if CODE == "dense" else (rows, count), tl.float32)

        for index in tl.range(steps, num_stages=STAGES if count == 1 and STAGES > 1 else None):
            step = split * steps + index
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            inside = (k < K) | even
            if CODE == "dense":
                at = weight + n.to(tl.int64)[:, None] * K + k
                w = tl.load(at, mask=inside, other=0.0, eviction_policy="evict_first")
                if count == 1:
                    a, squares = _inputs(tokens, gain, k, inside, squares)
                    total += w.to(tl.float32) * a
                else:
                    a = tl.load(tokens + k, mask=inside & real, other=0.0)
                    total = tl.dot(a, tl.trans(w), total, input_precision="ieee")
            elif count == 1:
                total, squares = _lone_step(
                    total, squares, tokens, gain, weight, scales, zeros, n, step, K, CODE, GROUP,
                    BLOCK_K, even,
                )  # fmt: skip
            else:  # only the left operand of a matrix unit may come straight from registers
                a = tl.load(tokens + k, mask=inside & real, other=0.0)
                w = codes.weight_tile(
                    weight, scales, zeros, n, step, dtype, K, CODE, GROUP, BLOCK_K, even
                )
                total = _await(tl.dot(w, tl.trans(a), total, input_precision="ieee"))

        if count == 1:
            total = tl.sum(total, axis=1)[None, :]
            if CODE != "dense":
                total *= _lone_unit(CODE)
            if gain is not None:
                total *= tl.rsqrt(tl.sum(tl.sum(squares, axis=1)) / K + eps)
        elif CODE != "dense":
            total = tl.trans(total)
    return total


@triton.jit
def _await(total: tl.tensor) -> tl.tensor:
    """A use of a sum that costs nothing, and keeps its product from running into the next step.

    On Hopper, Triton 3.6 would let that step overwrite weights which the product is still reading.
    """
    return tl.fma(total, 1.0, tl.full(total.shape, 1 << 31, tl.uint32).to(tl.float32, bitcast=True))


@triton.jit
def _inputs(
    token: tl.tensor, gain: tl.tensor, k: tl.tensor, inside: tl.tensor, squares: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    a = tl.load(token + k, mask=inside, other=0.0).to(tl.float32)
    if gain is not None:
        squares += a * a
        a *= tl.load(gain + k, mask=inside, other=0.0).to(tl.float32)
    return a, squares


@triton.constexpr_function
def _covering(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.constexpr_function
def _lone_unit(code: str) -> float:
    return 2.0 ** ((127 - code_bias(code) if exponent_bits(code) else 149) - _RAISED.value)


@triton.jit
def _lone_step(
    total: tl.tensor,
    squares: tl.tensor,
    token: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane takes half a run of every row. Scales and zeros are applied to its sums."""
    rows: tl.constexpr = total.shape[0]
    lanes: tl.constexpr = total.shape[1]
    planes: tl.constexpr = 16 // code_bits(CODE)
    shared: tl.constexpr = min(planes, GROUP // 16)
    words = tl.reshape(codes.load_words(weight, n, step, K, CODE, BLOCK_K, EVEN), (rows, lanes, 4))
    lane = tl.arange(0, lanes)[:, None]
    first = step * BLOCK_K + lane // 2 * (16 * planes) + lane % 2 * 8 + tl.arange(0, 8)[None, :]
    # A flat load is laid out like the words. Triton would spread a square one over the rows.
    flat_n = tl.reshape(tl.broadcast_to(n[:, None], (rows, lanes)), (rows * lanes,))
    flat_run = step * BLOCK_K + tl.arange(0, rows * lanes) % lanes // 2 * (16 * planes)
    for start in tl.static_range(0, planes, shared):
        group = (flat_run + 16 * start) // GROUP
        scale, zero, offset = codes.load_groups(scales, zeros, flat_n, group, K, CODE, GROUP, EVEN)
        sums, inputs = tl.zeros((rows, lanes, 4), tl.float32), tl.zeros((lanes, 4), tl.float32)
        for plane in tl.static_range(start, start + shared):
            k = first + 16 * plane
            a, squares = _inputs(token, gain, k, (k < K) | EVEN, squares)
            low, high = tl.split(tl.reshape(a, (lanes, 4, 2)))
            sums += _times(words, low, plane * code_bits(CODE), CODE)
            sums += _times(words, high, plane * code_bits(CODE) + 16, CODE)
            inputs += low + high
        part = tl.sum(sums, axis=2)
        summed = tl.sum(inputs, axis=1)[None, :] * (1 / _lone_unit(CODE))
        if not exponent_bits(CODE):
            part -= tl.reshape(zero, (rows, lanes)) * summed
        total += tl.reshape(scale, (rows, lanes)) * part
        if zeros is not None and zeros.dtype.element_ty != tl.int16:
            total -= tl.reshape(offset, (rows, lanes)) * summed
    return total, squares


@triton.jit
def _times(words: tl.tensor, a: tl.tensor, BIT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """The codes that start at BIT, times `a`, over `_lone_unit`."""
    bits: tl.constexpr = code_bits(CODE)
    if exponent_bits(CODE):
        top = (words << 32 - bits - BIT).to(tl.int32, bitcast=True)
        spread = (top >> 8 - exponent_bits(CODE)).to(tl.uint32, bitcast=True)
        tiny = spread & (1 << 31 | (1 << bits - 1) - 1 << 24 + exponent_bits(CODE) - bits)
        a *= 2.0**_RAISED
    else:  # a float32 is linear in its lowest 24 bits, so most codes need no shift
        shift: tl.constexpr = BIT if BIT + bits > 24 else 0
        tiny = words >> shift & (1 << bits) - 1 << BIT - shift
        a *= 2.0 ** (_RAISED - BIT + shift)
    return tiny.to(tl.float32, bitcast=True) * a[None, :, :]


@triton.jit
def sliced_sums(
    tokens: tl.tensor,
    real: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    first: tl.tensor,
    STEPS: tl.constexpr,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Warps share out slices of each block, each within one group, and scale only their sums."""
    count: tl.constexpr = tokens.shape[0]
    columns: tl.constexpr = max(count, 8)
    width: tl.constexpr = BLOCK_K // SLICES
    dtype: tl.constexpr = tokens.dtype.element_ty
    middle: tl.constexpr = 0 if exponent_bits(CODE) else 1 << code_bits(CODE) - 1
    own = tl.arange(0, SLICES)[:, None]
    if gain is not None:
        everywhere = tl.arange(0, _covering(K))[None, :]
        whole = tl.load(tokens + everywhere, mask=everywhere < K, other=0.0).to(tl.float32)
        if dtype == tl.float16:
            shrink = tl.rsqrt(tl.sum(tl.sum(whole * whole, axis=1)) / K + eps)
    total = tl.zeros((SLICES, n.shape[0], columns), tl.float32)
    group = (first * SLICES + own) // (GROUP // width)
    next_scale, next_zero = codes.fetch_groups(scales, zeros, n[None, :], group, K, GROUP, EVEN)
    for index in range(STEPS):
        step = first + index
        k = (step * SLICES + own)[:, :, None] * width + tl.arange(0, width)[None, None, :]
        inside = (k < K) | EVEN
        a = tl.load(
            tokens[None, :, :] + k, mask=(real[None, :, :] | (count == 1)) & inside, other=0.0
        )
        if gain is not None:
            gains = tl.load(gain + k, mask=inside, other=0.0)
            a = (a.to(tl.float32) * shrink * gains).to(dtype) if dtype == tl.float16 else a * gains
        a = tl.permute(tl.broadcast_to(a, (SLICES, columns, width)), (0, 2, 1))
        tiny = codes.unpack(codes.load_words(weight, n, step, K, CODE, BLOCK_K, EVEN), CODE, dtype)
        tiny = tl.reshape(tiny, (n.shape[0], SLICES, width))
        w = codes.centred(tiny, tl.full((1, 1, 1), middle, tl.float32), CODE, dtype)
        w = tl.permute(codes.narrow(w, dtype, True), (1, 0, 2))
        scale, zero, offset = codes.read_groups(next_scale, next_zero, zeros, CODE)
        if GROUP < K:  # a step ahead, as Triton does not pipeline loads this small
            group = ((step + 1) * SLICES + own) // (GROUP // width)
            next_scale, next_zero = codes.fetch_groups(
                scales, zeros, n[None, :], group, K, GROUP, False
            )
        total += tl.dot(w, a, input_precision="ieee") * scale[:, :, None]
        if zeros is not None:
            if zeros.dtype.element_ty == tl.int16:
                offset = (zero - middle) * scale
            ones = codes.striped(1 / shortfall(CODE, dtype), 1 / shortfall(CODE, dtype), w)
            total -= tl.dot(ones, a, input_precision="ieee") * offset[:, :, None]
    if count == 1:
        total = tl.sum(tl.max(total, axis=2), axis=0)[None, :]
    else:
        total = tl.trans(tl.sum(total, axis=0))
    if gain is not None and dtype != tl.float16:
        total *= tl.rsqrt(tl.sum(tl.sum(whole * whole, axis=1)) / K + eps)
    return total * shortfall(CODE, dtype)
