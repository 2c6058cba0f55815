"""The kernels between matrix products: norm, gated activation, and RoPE with the cache write."""

import triton
import triton.language as tl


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
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    value = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=inside).to(tl.float32)
    tl.store(out + at, value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * gain, mask=inside)


@triton.jit
def gate(a: tl.tensor, b: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    return a * tl.sigmoid(a) * b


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
) -> None:
    """`a` is at `column` of a head and `b` half a head on. Heads run queries, keys, values."""
    half: tl.constexpr = SIZE // 2
    is_value = head >= HEADS + KV_HEADS
    cos = tl.load(angles + column, mask=mask)
    sin = tl.load(angles + half + column, mask=mask)
    a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    cached = (((slot // PAGE).to(tl.int64) * KV_HEADS + kv_head) * PAGE + slot % PAGE) * SIZE
    query = (token.to(tl.int64) * HEADS + head) * SIZE
    _store_halves(queries + query + column, a, b, mask & (head < HEADS), half)
    _store_halves(keys + cached + column, a, b, mask & (head >= HEADS) & ~is_value, half)
    _store_halves(values + cached + column, a, b, mask & is_value, half)


@triton.jit
def _store_halves(
    to: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(to, a, mask=mask)
    tl.store(to + HALF, b, mask=mask)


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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    half: tl.constexpr = SIZE // 2
    total: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (head < total) & (column < half)
    source = qkv + (token.to(tl.int64) * total + head) * SIZE + column
    a = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(source + half, mask=mask, other=0.0).to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / SIZE + eps)
        is_value = head >= HEADS + KV_HEADS
        gain_a = _head_gain(query_gain, key_gain, column, column < half, head < HEADS)
        gain_b = _head_gain(query_gain, key_gain, half + column, column < half, head < HEADS)
        a = tl.where(is_value, a, a * scale * gain_a)
        b = tl.where(is_value, b, b * scale * gain_b)
    angles = rope + tl.load(positions + token).to(tl.int64) * SIZE + head * 0
    rotate_and_store(
        a, b, token, head, column, mask, angles, tl.load(slots + token), queries, keys, values,
        HEADS, KV_HEADS, SIZE, PAGE,
    )  # fmt: skip


@triton.jit
def _head_gain(
    query: tl.tensor, key: tl.tensor, column: tl.tensor, mask: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    gain = tl.where(is_query, tl.load(query + column, mask=mask), tl.load(key + column, mask=mask))
    return gain.to(tl.float32)
