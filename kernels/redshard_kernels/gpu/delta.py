"""The Gated DeltaNet's kernels. Each is launched once for single tokens, and once for prompts.

A program for prompts needs many registers, so there are few, and each looks through the entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from redshard_kernels.delta.types import DeltaWeights, Recurrence
from redshard_kernels.gpu.launcher import Launcher

_COLUMNS = 32


def delta_net(
    launch: Launcher,
    chunk: int,
    projected: Tensor,
    controls: Tensor,
    weights: DeltaWeights,
    step: Recurrence,
) -> Tensor:
    shape, count, entries = weights.shape, len(projected), len(step.entries) - 1
    mixed, out = (projected.new_empty(count, width) for width in (shape.channels, shape.values))
    where = (*step, step.slots.stride(0), step.states.stride(0), entries)
    kinds = (False, True)[: 1 + (count > 1)]
    for prompts in kinds:
        tokens, channels, sharers = (32, 64, 8) if prompts else (4, 512, 1)
        grid = (1 if prompts else entries, triton.cdiv(shape.channels, channels), sharers)
        launch(
            convolve, grid, projected, weights.taps, mixed, *where, PROMPTS=prompts,
            WIDTH=projected.shape[1], CHANNELS=shape.channels, TAPS=shape.taps,
            BLOCK_T=tokens, BLOCK_C=channels, num_stages=1,
        )  # fmt: skip
    for prompts in kinds:
        columns = triton.cdiv(shape.value_size, _COLUMNS)
        launch(
            delta_rule, (columns, shape.value_heads, 2 if prompts else entries), mixed, controls,
            weights.log_rates, weights.step_biases, out, *where, prompts, *shape[:4], shape.history,
            BLOCK_K=max(16, triton.next_power_of_2(shape.key_size)), BLOCK_V=_COLUMNS,
            LEVELS=chunk.bit_length() - 1, num_stages=1,
            PRECISION="ieee" if out.dtype == torch.float32 else None,
        )  # fmt: skip
    launch(
        gated_norm, (count, triton.cdiv(shape.value_heads, 8)), out, projected[:, shape.channels :],
        *weights.norm, WIDTH=projected.shape[1], HEADS=shape.value_heads, SIZE=shape.value_size,
        BLOCK_HEADS=8, BLOCK_SIZE=triton.next_power_of_2(shape.value_size),
    )  # fmt: skip
    return out


@triton.jit
def _entry(
    entry: tl.tensor, positions: tl.tensor, slots: tl.tensor, row_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first token, its slot, and that token's position."""
    row, first = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
    return first, tl.load(slots + row * row_stride).to(tl.int64), tl.load(positions + first)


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
    for index in range(tl.program_id(0), used, tl.num_programs(0)):
        count = tl.load(entries + index * 4 + 2)
        if count > 1 if PROMPTS else count == 1:
            first, slot, start = _entry(entries + index * 4, positions, slots, row_stride)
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


@triton.jit(do_not_specialize=["used"])
def delta_rule(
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
    used: tl.tensor,
    PROMPTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Holds some columns of one head's memory, and takes 2**LEVELS tokens at a time."""
    width: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    head, depth = tl.program_id(1), tl.arange(0, BLOCK_K)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    kept = (depth[:, None] < K) & (column < V)
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)
    for index in range(tl.program_id(2), used, tl.num_programs(2)):
        count = tl.load(entries + index * 4 + 2)
        if count > 1 if PROMPTS else count == 1:
            first, slot, start = _entry(entries + index * 4, positions, slots, row_stride)
            held = states + slot * state_stride + HISTORY + (head * K + depth[:, None]) * V + column
            memory = tl.load(held, mask=kept & (depth[:, None] < K * start), other=0.0)
            for block in range(0, count if PROMPTS else 1, 1 << LEVELS):
                at = block + tl.arange(0, 1 << LEVELS if PROMPTS else 1)[:, None]
                real, token = at < count, first + at
                own = mixed + token * width + head // (HEADS // KEY_HEADS) * K + depth
                q = _unit(tl.load(own, mask=real & (depth < K), other=0.0))
                k = _unit(tl.load(own + KEY_HEADS * K, mask=real & (depth < K), other=0.0))
                values = mixed + token * width + 2 * KEY_HEADS * K + head * V + column
                v = tl.load(values, mask=real & (column < V), other=0.0)
                control = controls + token * 2 * HEADS + head
                strength = tl.sigmoid(tl.load(control, mask=real, other=0.0).to(tl.float32))
                time = _softplus(tl.load(control + HEADS, mask=real, other=0.0) + bias)
                log = tl.where(real, -rate * time, 0.0)
                if PROMPTS:
                    memory, read = _chunk(memory, q, k, v, strength, log, LEVELS, PRECISION)
                else:
                    memory, key = memory * tl.exp(log), tl.trans(k)
                    memory += key * (strength * (v - tl.sum(memory * key, 0, keep_dims=True)))
                    read = tl.sum(memory * tl.trans(q), 0, keep_dims=True)
                to = out + (token * HEADS + head) * V + column
                tl.store(to, read * K**-0.5, mask=real & (column < V))
            tl.store(held, memory, mask=kept)


@triton.jit
def _chunk(
    memory: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log: tl.tensor,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As the twin. The triangular matrix is inverted in blocks that double in size."""
    i, j = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    last, log = tl.sum(log), tl.cumsum(tl.sum(log, axis=1))
    between = tl.exp(tl.where(i >= j, log[:, None] - log[None, :], -float("inf")))
    overlaps = tl.where(i > j, strength * between * _dot(k, tl.trans(k), v), 0.0)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -overlaps, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        corner = tl.dot(inverse, corner, input_precision=PRECISION)
        inverse -= tl.dot(corner, inverse, input_precision=PRECISION)
    faded = tl.exp(log)[:, None]
    corrections = _dot(inverse, strength * (v - faded * _dot(k, memory, v)), v)
    read = faded * _dot(q, memory, v) + _dot(between * _dot(q, tl.trans(k), v), corrections, v)
    corrections *= tl.exp(last - log)[:, None]
    return memory * tl.exp(last) + _dot(tl.trans(k), corrections, v), read


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="ieee")


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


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
