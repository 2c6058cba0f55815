"""The kernels between matrix products: norm, gated activation, and RoPE with the cache write."""

import triton
import triton.language as tl

from redshard_kernels.types import CLAMPED_LIMIT, CLAMPED_SLOPE

_LIMIT, _SLOPE = tl.constexpr(CLAMPED_LIMIT), tl.constexpr(CLAMPED_SLOPE)


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    value, gain = tl.load(x + at, mask=inside, other=0.0), tl.load(weight + column, mask=inside)
    tl.store(out + at, _normed(value, gain, eps, WIDTH), mask=inside)


@triton.jit
def norm_add(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    residual: tl.tensor,
    next_weight: tl.tensor,
    next_eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    value, total = tl.load(x + at, inside, 0.0), tl.load(residual + at, inside, 0.0)
    gain = tl.load(weight + column, inside, 0.0)
    next_gain = tl.load(next_weight + column, inside, 0.0)
    total = (total + _normed(value, gain, eps, WIDTH)).to(total.dtype)
    tl.store(residual + at, total, mask=inside)
    tl.store(out + at, _normed(total, next_gain, next_eps, WIDTH), mask=inside)


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain.to(tl.float32)


@triton.jit
def gate(a: tl.tensor, b: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == "clamped":  # NaN must survive, so that the sampler reports it
        a = tl.where(a > _LIMIT, _LIMIT, a)
        b = tl.where(b > _LIMIT, _LIMIT, tl.where(b < -_LIMIT, -_LIMIT, b)) + 1
        opening = _SLOPE * a
    elif GATE == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        opening = 1.5957691216057308 * (a + 0.044715 * a * a * a)
    else:
        opening = a
    return a * tl.sigmoid(opening) * b


@triton.jit
def gated_activation(
    x: tl.tensor, out: tl.tensor, GATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    a = tl.load(x + token * 2 * WIDTH + column, mask=inside).to(tl.float32)
    b = tl.load(x + token * 2 * WIDTH + WIDTH + column, mask=inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate(a, b, GATE), mask=inside)


@triton.jit
def rotate_and_store(
    a: tl.tensor,
    b: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    angles: tl.tensor,
    slot: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    UNTURNED: tl.constexpr = 0,
    key_scales: tl.tensor = None,
    value_scales: tl.tensor = None,
) -> None:
    """`a` and `b` are pair number `column` of a head. Heads run queries, keys, values.

    With scales, each of their rows is a whole head.
    """
    pairs: tl.constexpr = (SIZE - UNTURNED) // 2
    is_value = head >= HEADS + KV_HEADS
    turning = (column < pairs) | (UNTURNED == 0)
    cos = tl.load(angles + column, mask=mask & turning)
    sin = tl.load(angles + pairs + column, mask=mask & turning)
    turning = turning & ~is_value
    a, b = tl.where(turning, a * cos - b * sin, a), tl.where(turning, b * cos + a * sin, b)
    column, half = _pair(column, SIZE, UNTURNED)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    cached = (((slot // PAGE).to(tl.int64) * KV_HEADS + kv_head) * PAGE + slot % PAGE) * SIZE
    query = (token.to(tl.int64) * HEADS + head) * SIZE
    _store_halves(queries + query + column, a, b, mask & (head < HEADS), half)
    if key_scales is not None:
        peak = tl.max(tl.where(mask, tl.maximum(tl.abs(a), tl.abs(b)), 0), axis=1, keep_dims=True)
        peak += tl.sum(tl.where(mask, (a + b) * 0, 0), axis=1, keep_dims=True)  # NaN must show
        scale = (peak * (1.008 / 127) + 1e-30).to(tl.bfloat16)
        a, b = (
            tl.floor(a / scale.to(tl.float32) + 0.5),
            tl.floor(b / scale.to(tl.float32) + 0.5),
        )
        tl.store(key_scales + cached // SIZE, scale, mask=(head >= HEADS) & ~is_value)
        stored = is_value & (kv_head < KV_HEADS)
        tl.store(value_scales + cached // SIZE, scale, mask=stored)
    _store_halves(keys + cached + column, a, b, mask & (head >= HEADS) & ~is_value, half)
    if key_scales is None:
        _store_halves(values + cached + column, a, b, mask & is_value, half)
    else:
        swapped = cached - slot % PAGE * (SIZE - 1) + column * PAGE
        _store_halves(values + swapped, a, b, mask & is_value, half * PAGE)


@triton.jit
def _pair(pair: tl.tensor, SIZE: tl.constexpr, UNTURNED: tl.constexpr) -> tl.tensor:
    """Where in a head a pair begins, and how far on it ends. What does not turn is paired too."""
    pairs: tl.constexpr = (SIZE - UNTURNED) // 2
    column, apart = pair, pairs
    if UNTURNED:
        column = tl.where(pair < pairs, pair, pair + pairs)
        apart = tl.where(pair < pairs, pairs, UNTURNED // 2)
    return column, apart


@triton.jit
def _store_halves(
    to: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, apart: tl.tensor
) -> None:
    tl.store(to, a, mask=mask)
    tl.store(to + apart, b, mask=mask)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    UNTURNED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    half: tl.constexpr = SIZE // 2
    total: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (head < total) & (column < half)
    first, apart = _pair(column, SIZE, UNTURNED)
    source = qkv + (token.to(tl.int64) * total + head) * SIZE + first
    a = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(source + apart, mask=mask, other=0.0).to(tl.float32)
    if query_gain is not None:
        is_value = head >= HEADS + KV_HEADS
        gain_a = _head_gain(query_gain, key_gain, first, column < half, head < HEADS)
        gain_b = _head_gain(query_gain, key_gain, first + apart, column < half, head < HEADS)
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / SIZE + eps)
        a = tl.where(is_value, a, a * scale * gain_a)
        b = tl.where(is_value, b, b * scale * gain_b)
    angles = rope + position.to(tl.int64) * (SIZE - UNTURNED) + head * 0
    rotate_and_store(
        a, b, token, head, column, mask, angles, slot, queries, keys, values,
        HEADS, KV_HEADS, SIZE, PAGE, UNTURNED, key_scales, value_scales,
    )  # fmt: skip


@triton.jit
def _head_gain(
    query: tl.tensor, key: tl.tensor, column: tl.tensor, mask: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    gain = tl.where(is_query, tl.load(query + column, mask=mask), tl.load(key + column, mask=mask))
    return gain.to(tl.float32)
