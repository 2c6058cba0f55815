"""Reads tiles of a `Quantised` matrix.

Codes become floats with no conversion instruction. Masked in place, an integer is a subnormal
float, and a small float is a larger one with too low an exponent. A product with a power of two
then gives the value exactly, and lifts it clear of matrix units that flush subnormals.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip


@triton.constexpr_function
def code_bits(code: str) -> int:
    return int(code[-1])


@triton.constexpr_function
def exponent_bits(code: str) -> int:
    return {"fp4": 2, "fp8": 4}.get(code, 0)


@triton.constexpr_function
def code_bias(code: str) -> int:
    return {"fp4": 1, "fp8": 7}.get(code, 0)


@triton.constexpr_function
def middle_code(code: str) -> int:
    return {"int4": 8, "int8": 128}.get(code, 0)


@triton.constexpr_function
def shortfall(code: str, dtype: tl.dtype) -> float:
    """How much too small `centred` leaves a value, since its power of two must fit the type."""
    return 1.0 if code.startswith("fp") else 512.0 if dtype == tl.float16 else 64.0


@triton.constexpr_function
def _width(pointer: tl.pointer_type) -> int:
    return int(pointer.element_ty.primitive_bitwidth)


@triton.jit
def load_words(
    weight: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    CODE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Those of rows `n` in one block of columns. EVEN promises that the whole block exists."""
    each: tl.constexpr = 32 // code_bits(CODE)
    stride: tl.constexpr = (K + 8 * each - 1) // (8 * each) * 8
    word = step * (BLOCK_K // each) + tl.arange(0, BLOCK_K // each)[None, :]
    at = weight + n.to(tl.int64)[:, None] * stride + word
    words = tl.load(at, mask=(word < stride) | EVEN, other=0, eviction_policy="evict_first")
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    group: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    EVEN: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Scales and zeros as they are stored, for `read_groups`. One load may stand for both."""
    stride: tl.constexpr = (K + GROUP - 1) // GROUP
    if stride == 1:
        group = tl.zeros_like(group)
    at, inside = n.to(tl.int64) * stride + group, (group < stride) | EVEN
    if zeros is not None and _width(scales.dtype) == 16 and _width(zeros.dtype) == 16:
        scale = tl.load(scales.to(tl.pointer_type(tl.uint32)) + at, mask=inside, other=0)
        stored = scale
    else:
        scale = tl.load(scales + at, mask=inside, other=0)
        stored = scale if zeros is None else tl.load(zeros + at, mask=inside, other=0)
    return scale, stored


@triton.jit
def read_groups(
    scale: tl.tensor, stored: tl.tensor, scales: tl.tensor, zeros: tl.tensor, CODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scale, zero and offset in float32, where a weight is `(code - zero) * scale - offset`."""
    if scale.dtype == tl.uint32:
        stored = (scale >> 16).to(tl.int16).to(zeros.dtype.element_ty, bitcast=True)
        scale = scale.to(tl.int16).to(scales.dtype.element_ty, bitcast=True)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    zero, offset = tl.full(scale.shape, middle_code(CODE), tl.float32), tl.zeros_like(scale)
    if zeros is not None:
        if stored.dtype == tl.int16:
            zero = stored.to(tl.float32)
        else:
            if CODE == "int8":  # the middle is far from codes of 4 or 5 bits, and 16 bits round
                zero = tl.where(stored == zero * scale, zero, 8.0)
            offset = stored.to(tl.float32) - zero * scale
    return scale, zero, offset


@triton.jit
def _plane(
    words: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, FRACTION: tl.constexpr
) -> tl.tensor:
    """As the bits of two 16-bit floats that have FRACTION bits after the point."""
    bits: tl.constexpr = code_bits(CODE)
    if exponent_bits(CODE):
        signed = words << 16 - bits * (PLANE + 1)
        low: tl.constexpr = FRACTION - (bits - 1 - exponent_bits(CODE))
        size = signed >> 16 - bits - low & ((1 << bits - 1) - 1 << low) * 0x10001
        pairs = signed & 0x80008000 | size
    else:  # an odd plane of four bits stays where it is, and so is 16 times as large
        pairs = words >> bits * PLANE // 8 * 8 & ((1 << bits) - 1 << bits * PLANE % 8) * 0x10001
    return pairs


@triton.jit
def unpack(words: tl.tensor, CODE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The codes in order, as tiny floats for `centred`."""
    rows: tl.constexpr = words.shape[0]
    count: tl.constexpr = words.shape[1] * 32 // code_bits(CODE)
    fraction: tl.constexpr = 10 if dtype == tl.float16 else 7
    runs = tl.reshape(words, (rows, words.shape[1] // 8, 8))
    first, second = _plane(runs, 0, CODE, fraction), _plane(runs, 1, CODE, fraction)
    if code_bits(CODE) == 8:
        pairs = tl.permute(tl.join(first, second), (0, 1, 3, 2))
    else:
        even = tl.join(first, _plane(runs, 2, CODE, fraction))
        odd = tl.join(second, _plane(runs, 3, CODE, fraction))
        pairs = tl.permute(tl.join(even, odd), (0, 1, 3, 4, 2))
    return tl.reshape(halves(tl.reshape(pairs, (rows, count // 2)), dtype), (rows, count))


@triton.jit
def halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The two floats in each word, along a new last dimension. float32 reads bfloat16."""
    if dtype == tl.float32 or (dtype == tl.bfloat16 and is_hip()):  # AMD has no bfloat16 arithmetic
        values = tl.join(pairs << 16, pairs & 0xFFFF0000).to(tl.float32, bitcast=True)
    else:
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
    return values


@triton.jit
def striped(even: tl.constexpr, odd: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A constant for the even planes, and one for the odd."""
    half: tl.constexpr = (like.numel // 32, 16)
    both = tl.join(tl.full(half, even, tl.float32), tl.full(half, odd, tl.float32))
    return tl.reshape(tl.permute(both, (0, 2, 1)), like.shape).to(like.dtype)


@triton.jit
def centred(tiny: tl.tensor, zero: tl.tensor, CODE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """`(code - zero) / shortfall`, which is exact in any type, for (rows, groups, columns)."""
    most: tl.constexpr = 2.0 ** ((15 if dtype == tl.float16 else 127) - code_bias(CODE))
    values = tiny * striped(most, most / 16 if CODE == "int4" else most, tiny)
    if not exponent_bits(CODE):
        values -= (zero * (1 / shortfall(CODE, dtype))).to(tiny.dtype)
    return values


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """For finite values. On gfx90a a conversion that minds NaN takes five instructions."""
    if values.dtype != dtype:
        bits = values.to(tl.int32, bitcast=True) + (0 if EXACT else 0x8000)
        values = (bits >> 16).to(tl.int16).to(dtype, bitcast=True)
    return values


@triton.jit
def weight_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    dtype: tl.constexpr,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The weights of rows `n` in one block of columns. Past K they are finite, and mean nothing."""
    width: tl.constexpr = min(GROUP, BLOCK_K)
    tiny = unpack(load_words(weight, n, step, K, CODE, BLOCK_K, EVEN), CODE, dtype)
    tiny = tl.reshape(tiny, (n.shape[0], BLOCK_K // width, width))
    group = step // (GROUP // width) * (BLOCK_K // width) + tl.arange(0, BLOCK_K // width)[None, :]
    scale, zero = load_groups(scales, zeros, n[:, None], group, K, GROUP, EVEN)
    scale, zero, offset = read_groups(scale, zero, scales, zeros, CODE)
    values = centred(tiny, zero[:, :, None], CODE, dtype)
    scale = (scale * shortfall(CODE, dtype)).to(tiny.dtype)[:, :, None]
    # The compiler pairs up 16-bit operations only if there is an addend, even one of zero.
    values = values * scale + (-offset).to(tiny.dtype)[:, :, None]
    return narrow(tl.reshape(values, (n.shape[0], BLOCK_K)), dtype, False)
