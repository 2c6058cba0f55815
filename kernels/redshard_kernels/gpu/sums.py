"""The inner loop of a product: some rows of a matrix, dense or quantised, times some tokens."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from redshard_kernels.gpu import codes
from redshard_kernels.gpu.lone_sums import lone_dense, lone_quantised, norm_scale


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
) -> tl.tensor:
    """float32 (tokens, rows), from a column of pointers to `tokens`, its mask, and rows `n`.

    Only part `split` of the inputs is summed. A lone token is normed if there is a `gain`: the
    norm's scale is the same across it, so it is applied once, after the sum.
    """
    steps: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    even: tl.constexpr = K % (BLOCK_K * SPLITS) == 0
    if SLICES > 1:
        y = _sliced(
            tokens, real, n, weight, scales, zeros, gain, eps, split * steps, steps, K, CODE, GROUP,
            BLOCK_K, SLICES, even,
        )  # fmt: skip
    elif tokens.shape[0] > 1 and CODE == "dense":
        y = _dense(tokens, real, n, weight, split * steps, steps, K, BLOCK_K, even)
    elif tokens.shape[0] > 1:
        y = _tiled(
            tokens, real, n, weight, scales, zeros, split * steps, steps, K, CODE, GROUP, BLOCK_K,
            even,
        )  # fmt: skip
    elif CODE == "dense":
        y = lone_dense(tokens, n, weight, gain, eps, K, BLOCK_K)
    else:
        y = lone_quantised(tokens, n, weight, scales, zeros, gain, eps, K, CODE, GROUP, BLOCK_K)
    return y


@triton.jit
def _dense(
    tokens: tl.tensor,
    real: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    STEPS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    rows = weight + n.to(tl.int64)[:, None] * K
    total = tl.zeros((tokens.shape[0], n.shape[0]), tl.float32)
    for start in range(0, STEPS * BLOCK_K, BLOCK_K):
        k = first * BLOCK_K + start + tl.arange(0, BLOCK_K)[None, :]
        inside = (k < K) | EVEN
        w = tl.load(rows + k, mask=inside, other=0.0, eviction_policy="evict_first")
        a = tl.load(tokens + k, mask=inside & real, other=0.0)
        total = tl.dot(a, tl.trans(w), total, input_precision="ieee")
    return total


@triton.jit
def _tiled(
    tokens: tl.tensor,
    real: tl.tensor,
    n: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first: tl.tensor,
    STEPS: tl.constexpr,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Unpacked weights go on the left, which a matrix unit can take straight from registers."""
    total = tl.zeros((n.shape[0], tokens.shape[0]), tl.float32)
    for index in range(STEPS):
        step = first + index
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(tokens + k, mask=((k < K) | EVEN) & real, other=0.0)
        w = codes.weight_tile(
            weight, scales, zeros, n, step, a.dtype, K, CODE, GROUP, BLOCK_K, EVEN
        )
        total = awaited(tl.dot(w, tl.trans(a), total, input_precision="ieee"))
    return tl.trans(total)


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """A use of a sum that costs nothing, and keeps its product from running into the next step.

    On Hopper, Triton 3.6 would let that step overwrite weights which the product is still reading.
    """
    minus_zero = tl.full(total.shape, 1 << 31, tl.uint32).to(tl.float32, bitcast=True)
    return tl.fma(total, 1.0, minus_zero)


@triton.jit
def _sliced(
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
    """Warps share out slices of each block, each within one group, and scale only their sums.

    A lone token is repeated, to fill the narrowest operand that a matrix unit takes.
    """
    count: tl.constexpr = tokens.shape[0]
    columns: tl.constexpr = max(count, 16 if is_hip() else 8)
    width: tl.constexpr = BLOCK_K // SLICES
    dtype: tl.constexpr = tokens.dtype.element_ty
    unit: tl.constexpr = 1 / codes.shortfall(CODE, dtype)
    middle = tl.full((1, 1, 1), codes.middle_code(CODE), tl.float32)
    own, real = tl.arange(0, SLICES)[:, None], real[None, :, :] | (count == 1)
    if gain is not None and dtype == tl.float16:  # too narrow for a token that is not yet normed
        shrink = norm_scale(tokens, eps, K)
    total = tl.zeros((SLICES, n.shape[0], columns), tl.float32)
    group = (first * SLICES + own) // (GROUP // width)
    held_scale, held_zero = codes.load_groups(scales, zeros, n[None, :], group, K, GROUP, EVEN)
    for index in range(STEPS):
        step = first + index
        k = (step * SLICES + own)[:, :, None] * width + tl.arange(0, width)[None, None, :]
        inside = (k < K) | EVEN
        a = tl.load(tokens[None, :, :] + k, mask=real & inside, other=0.0)
        if gain is not None:
            gains = tl.load(gain + k, mask=inside, other=0.0)
            a = (a.to(tl.float32) * shrink * gains).to(dtype) if dtype == tl.float16 else a * gains
        a = tl.permute(tl.broadcast_to(a, (SLICES, columns, width)), (0, 2, 1))
        tiny = codes.unpack(codes.load_words(weight, n, step, K, CODE, BLOCK_K, EVEN), CODE, dtype)
        w = codes.centred(tl.reshape(tiny, (n.shape[0], SLICES, width)), middle, CODE, dtype)
        w = tl.permute(codes.narrow(w, dtype, True), (1, 0, 2))
        scale, zero, offset = codes.read_groups(held_scale, held_zero, scales, zeros, CODE)
        if GROUP < K:  # a step ahead, as Triton pipelines only loads that feed a matrix unit
            group = ((step + 1) * SLICES + own) // (GROUP // width)
            held_scale, held_zero = codes.load_groups(scales, zeros, n[None, :], group, K, GROUP)
        total += tl.dot(w, a, input_precision="ieee") * scale[:, :, None]
        if zeros is not None:  # `striped` gives this product's operands the layout of the other's
            inputs = tl.dot(codes.striped(unit, unit, w), a, input_precision="ieee")
            total -= inputs * (offset + (zero - codes.middle_code(CODE)) * scale)[:, :, None]
    if count == 1:
        y = tl.sum(tl.max(total, axis=2), axis=0)[None, :]
    else:
        y = tl.trans(tl.sum(total, axis=0))
    if gain is not None and dtype != tl.float16:
        y *= norm_scale(tokens, eps, K)
    return y * codes.shortfall(CODE, dtype)
