"""The Gated DeltaNet's convolution and norm, and its rule for an entry of one token."""

import triton
import triton.language as tl

_SCAN = tl.constexpr(512)


@triton.jit
def read_entry(
    entry: tl.tensor, positions: tl.tensor, slots: tl.tensor, row_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first token, its slot, and that token's position."""
    row, first = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
    return first, tl.load(slots + row * row_stride).to(tl.int64), tl.load(positions + first)


@triton.jit
def prompt_entries(entries: tl.tensor, used: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range that holds all entries of several tokens."""
    begin, end = used, 0
    for start in range(0, used, _SCAN):
        index = start + tl.arange(0, _SCAN)
        several = tl.load(entries + index * 4 + 2, mask=index < used, other=0) > 1
        begin = tl.minimum(begin, tl.min(tl.where(several, index, used)))
        end = tl.maximum(end, tl.max(tl.where(several, index + 1, 0)))
    return begin, end


@triton.jit
def unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, axis=AXIS, keep_dims=True) + 1e-6)


@triton.jit
def read_controls(
    control: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A token's strength, and the logarithm of what it leaves of the memory."""
    strength = tl.sigmoid(tl.load(control).to(tl.float32))
    x = tl.load(control + HEADS) + tl.load(bias)
    small = tl.exp(-tl.abs(x))
    time = tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return strength, -tl.exp(tl.load(log_rate)) * time


@triton.jit(do_not_specialize=["used"])
def convolve(
    projected: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    used: tl.tensor,
    PROMPTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside, lane = channel < CHANNELS, tl.arange(0, BLOCK_T)[:, None]
    if PROMPTS:
        begin, end = prompt_entries(entries, used)
    else:
        begin, end = tl.program_id(0), tl.program_id(0) + 1
    for index in range(begin, end):
        count = tl.load(entries + index * 4 + 2)
        if count > 1 if PROMPTS else count == 1:
            first, slot, start = read_entry(entries + index * 4, positions, slots, row_stride)
            own = projected + first * WIDTH + channel
            past = states + slot * state_stride + (TAPS - 1) * CHANNELS + channel
            for block in range(tl.program_id(2) * BLOCK_T, count, tl.num_programs(2) * BLOCK_T):
                at = block + lane
                mask, total = inside & (at < count), tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
                for tap in tl.static_range(TAPS):
                    x = _input(own, past, at + tap - (TAPS - 1), mask, start, WIDTH, CHANNELS)
                    total += x * tl.load(taps + channel * TAPS + tap, mask=inside).to(tl.float32)
                to = out + (first + at) * CHANNELS + channel
                tl.store(to, total * tl.sigmoid(total), mask=mask)
            if tl.program_id(2) == 0:  # which alone has read the old history
                back, kept = lane - (TAPS - 1), inside & (lane < TAPS - 1)
                history = _input(own, past, count + back, kept, start, WIDTH, CHANNELS)
                tl.debug_barrier()
                tl.store(past + back * CHANNELS, history, mask=kept)


@triton.jit
def _input(
    own: tl.tensor,
    past: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    new = tl.load(own + at.to(tl.int64) * WIDTH, mask=mask & (at >= 0), other=0.0)
    return new + tl.load(past + at * CHANNELS, mask=mask & (at < 0) & (at >= -start), other=0.0)


@triton.jit
def advance_one(
    mixed: tl.tensor,
    controls: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program has some columns of one head's memory, in one entry."""
    entry, head = entries + tl.program_id(2) * 4, tl.program_id(1)
    if tl.load(entry + 2) != 1:
        return
    token, slot, start = read_entry(entry, positions, slots, row_stride)
    depth = tl.arange(0, BLOCK_K)[:, None]
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    held = states + slot * state_stride + HISTORY + (head * K + depth) * V + column
    kept = (depth < K) & (column < V)
    memory = tl.load(held, mask=kept & (depth < K * start), other=0.0)

    own = mixed + token * (2 * KEY_HEADS * K + HEADS * V)
    query = own + head // (HEADS // KEY_HEADS) * K + depth
    q = unit(tl.load(query, mask=depth < K, other=0.0), 0)
    k = unit(tl.load(query + KEY_HEADS * K, mask=depth < K, other=0.0), 0)
    v = tl.load(own + 2 * KEY_HEADS * K + head * V + column, mask=column < V, other=0.0)
    control = controls + token * 2 * HEADS + head
    strength, log = read_controls(control, log_rates + head, step_biases + head, HEADS)

    memory *= tl.exp(log)
    memory += k * (strength * (v - tl.sum(memory * k, 0, keep_dims=True)))
    tl.store(held, memory, mask=kept)
    read = tl.sum(memory * q, 0, keep_dims=True)
    tl.store(out + (token * HEADS + head) * V + column, read * K**-0.5, mask=column < V)


@triton.jit
def gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Norms each head in place, and gates it."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    at, mask = head * SIZE + column, (head < HEADS) & (column < SIZE)
    value = tl.load(x + token * HEADS * SIZE + at, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(gates + token * WIDTH + at, mask=mask, other=0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, axis=1, keep_dims=True) / SIZE + eps)
    value *= tl.load(gain + column, mask=column < SIZE).to(tl.float32) * gate * tl.sigmoid(gate)
    tl.store(x + token * HEADS * SIZE + at, value, mask=mask)
