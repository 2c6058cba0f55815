"""Causal attention over the paged cache, one tile at a time, and the merge of partial results.

A tile is some adjacent tokens of the step against one range of one page table. That covers a
chunk of a prompt, a slice of a long context, and a prefix that many requests share.
"""

import triton
import triton.language as tl


@triton.jit
def attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    partial_lse: tl.tensor,
    tiles: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    row_stride: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program for each tile and KV head. See `tiles.py` for the two tables."""
    group: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 6, tl.program_id(0) % KV_HEADS
    first, count, row = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    start, stop, part = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    if count == 0:
        return

    lane, column = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_SIZE)[None, :]
    real = lane // group < count
    token, head = first + tl.where(real, lane // group, 0), kv_head * group + lane % group
    mask = real[:, None] & (column < SIZE)
    at = ((token.to(tl.int64) * HEADS + head) * SIZE)[:, None] + column
    q = tl.load(queries + at, mask=mask, other=0.0)
    position = tl.load(positions + token)
    stop = tl.minimum(stop, tl.load(positions + first + count - 1) + 1)  # see `Layout.slack`
    slot = (tl.load(places + token * 2) + part) * HEADS + head

    table, head_offset = pages + row.to(tl.int64) * row_stride, kv_head * PAGE * SIZE
    keys, values = keys + head_offset, values + head_offset
    if key_scales is not None:
        key_scales, value_scales = key_scales + kv_head * PAGE, value_scales + kv_head * PAGE
    total = tl.zeros((BLOCK_M, BLOCK_SIZE), tl.float32)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    weight = tl.zeros((BLOCK_M,), tl.float32)
    if WINDOW > 0:
        start = tl.maximum(start, (tl.min(position) - WINDOW + 1) // PAGE * PAGE)
    elif BLOCK_M > 16:  # keys that every token sees need no mask
        clear = tl.maximum(tl.minimum(stop, tl.min(position) + 1) - start, 0)
        clear = start + clear // BLOCK_N * BLOCK_N
        total, peak, weight = _sweep(
            total, peak, weight, q, position, keys, values, key_scales, value_scales, table,
            start, clear, SCALE, CAP, WINDOW, KV_HEADS, SIZE, PAGE, BLOCK_N, BLOCK_SIZE, False,
        )  # fmt: skip
        start = clear
    total, peak, weight = _sweep(
        total, peak, weight, q, position, keys, values, key_scales, value_scales, table,
        start, stop, SCALE, CAP, WINDOW, KV_HEADS, SIZE, PAGE, BLOCK_N, BLOCK_SIZE, True,
    )  # fmt: skip

    if sinks is not None:  # counted once, in a token's first part
        sink = tl.load(sinks + head).to(tl.float32) * 1.4426950408889634
        sink = tl.where(part <= 0, sink, -float("inf"))
        higher = tl.maximum(peak, sink)
        fade = tl.exp2(peak - higher)
        total, weight = total * fade[:, None], weight * fade + tl.exp2(sink - higher)
        peak = higher
    weight = tl.where(weight == 0, 1.0, weight)  # no key was visible: the peak stays at -1e30
    total *= (1 / weight)[:, None]
    if part < 0:
        tl.store(out + at, total, mask=mask)
    else:
        tl.store(partial + slot[:, None] * SIZE + column, total, mask=mask)
        tl.store(partial_lse + slot, peak + tl.log2(weight), mask=real)


@triton.jit
def _sweep(
    total: tl.tensor,
    peak: tl.tensor,
    weight: tl.tensor,
    q: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax in base 2 over keys from `start`, a multiple of PAGE, up to `stop`."""
    lane, column = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_SIZE)[None, :]
    within_page = (lane % PAGE * SIZE)[:, None] + column
    # Reading page numbers a round early lets the compiler pipeline the loads that depend on them.
    ahead = tl.load(table + start // PAGE + lane // PAGE, mask=start + lane < stop, other=0)
    if key_scales is not None:  # it pipelines none that do not feed a product, so likewise
        next_key, next_value = _scales(key_scales, value_scales, ahead, KV_HEADS, PAGE)
        second = table + (start + BLOCK_N) // PAGE + lane // PAGE
        further = tl.load(second, mask=start + lane + BLOCK_N < stop, other=0)
    for block in range(start, stop, BLOCK_N):
        n, page = block + lane, ahead
        inside = (n < stop) | (not MASKED)
        following = table + (block + BLOCK_N) // PAGE + lane // PAGE
        ahead = tl.load(following, mask=n + BLOCK_N < stop, other=0)
        at = (page.to(tl.int64) * (KV_HEADS * PAGE * SIZE))[:, None] + within_page
        mask = inside[:, None] & ((column < SIZE) | (SIZE == BLOCK_SIZE))
        k = tl.load(keys + at, mask=mask, other=0.0).to(q.dtype)
        if key_scales is None:
            v = tl.load(values + at, mask=mask, other=0.0)
        else:  # any byte is a finite value, and its gain masks it
            swapped = page.to(tl.int64) * (KV_HEADS * PAGE * SIZE) + lane % PAGE
            swapped = tl.max_contiguous(tl.multiple_of(swapped, PAGE), PAGE)
            across = tl.minimum(tl.arange(0, BLOCK_SIZE), SIZE - 1)[:, None] * PAGE
            v = tl.trans(tl.load(values + swapped[None, :] + across).to(q.dtype))
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if key_scales is not None:
            scores *= tl.where(inside, next_key.to(tl.float32), 0.0)[None, :]
            gain = tl.where(inside, next_value.to(tl.float32), 0.0)
            next_key, next_value = _scales(key_scales, value_scales, further, KV_HEADS, PAGE)
            further = tl.load(following + BLOCK_N // PAGE, mask=n + 2 * BLOCK_N < stop, other=0)
        if CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1) * (CAP / SCALE)
        if MASKED:
            visible = n[None, :] <= tl.minimum(position, stop - 1)[:, None]
            if WINDOW > 0:
                visible &= n[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        # MI200's matrix units flush float16 subnormals, so chances are lifted clear of them.
        lift: tl.constexpr = 14 if v.dtype == tl.float16 else 0
        higher = tl.maximum(peak, tl.max(scores, axis=1) * SCALE - lift)
        chances = tl.exp2(scores * SCALE - higher[:, None])
        fade = tl.exp2(peak - higher)
        weight = weight * fade + tl.sum(chances, axis=1)
        if key_scales is not None:
            if lift:  # which leaves the chances no room for it
                v *= gain.to(v.dtype)[:, None]
            else:
                chances *= gain[None, :]
        total = tl.dot(chances.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    return total, peak, weight


@triton.jit
def _scales(
    keys: tl.tensor, values: tl.tensor, page: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    slot = page.to(tl.int64) * (KV_HEADS * PAGE) + tl.arange(0, page.shape[0]) % PAGE
    return tl.load(keys + slot), tl.load(values + slot)


@triton.jit
def merge_parts(
    partial: tl.tensor,
    partial_lse: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Weighs a token's partial results by their log-sum-exp."""
    token = tl.program_id(0)
    slot, parts = tl.load(places + token * 2), tl.load(places + token * 2 + 1)
    if parts == 0:
        return
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
    column = tl.arange(0, BLOCK_SIZE)[None, None, :]
    total = tl.zeros((BLOCK_HEADS, 1, BLOCK_SIZE), tl.float32)
    peak = tl.full((BLOCK_HEADS, 1, 1), -1e30, tl.float32)
    weight = tl.zeros((BLOCK_HEADS, 1, 1), tl.float32)
    for block in range(0, parts, BLOCK_PARTS):
        part = block + tl.arange(0, BLOCK_PARTS)[None, :, None]
        at, inside = (slot + part) * HEADS + head, (part < parts) & (head < HEADS)
        lse = tl.load(partial_lse + at, mask=inside, other=-float("inf"))
        result = tl.load(partial + at * SIZE + column, mask=inside & (column < SIZE), other=0.0)
        higher = tl.maximum(peak, tl.max(lse, axis=1, keep_dims=True))
        share, fade = tl.exp2(lse - higher), tl.exp2(peak - higher)
        total = total * fade + tl.sum(result * share, axis=1, keep_dims=True)
        weight = weight * fade + tl.sum(share, axis=1, keep_dims=True)
        peak = higher
    to = out + (token.to(tl.int64) * HEADS + head) * SIZE + column
    tl.store(to, total / tl.maximum(weight, 1.0), mask=(head < HEADS) & (column < SIZE))
