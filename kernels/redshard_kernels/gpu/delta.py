"""Launches the Gated DeltaNet: some kernels for entries of one token, and others for prompts.

A program for prompts needs many registers, so there are few, and each looks through the entries.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.delta.types import DeltaWeights, Recurrence
from redshard_kernels.gpu import delta_chunks, delta_tokens
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.tuning import Chunks

_COLUMNS = 16
"""Of a head's memory, for each program that advances it by one token."""


def delta_net(
    launch: Launcher,
    chunks: Chunks,
    projected: Tensor,
    controls: Tensor,
    weights: DeltaWeights,
    step: Recurrence,
) -> Tensor:
    shape, count, entries = weights.shape, len(projected), len(step.entries) - 1
    mixed, out = (projected.new_empty(count, width) for width in (shape.channels, shape.values))
    where = (*step, step.slots.stride(0), step.states.stride(0))
    for prompts in (False, True)[: 1 + (count > 1)]:
        tokens, channels, sharers = (32, 64, 8) if prompts else (4, 512, 1)
        grid = (1 if prompts else entries, cdiv(shape.channels, channels), sharers)
        launch(
            delta_tokens.convolve, grid, projected, weights.taps, mixed, *where, entries,
            PROMPTS=prompts, WIDTH=projected.shape[1], CHANNELS=shape.channels, TAPS=shape.taps,
            BLOCK_T=tokens, BLOCK_C=channels, num_stages=1,
        )  # fmt: skip

    inputs = mixed, controls, weights.log_rates, weights.step_biases
    depth = max(16, next_power_of_2(shape.key_size))
    launch(
        delta_tokens.advance_one, (cdiv(shape.value_size, _COLUMNS), shape.value_heads, entries),
        *inputs, out, *where, *shape[:4], shape.history, depth, _COLUMNS, num_warps=2,
    )  # fmt: skip
    if count > 1:
        chunk, columns, stages = chunks if out.itemsize == 2 else (16, 16, 1)
        solved = (
            out.new_empty(count, shape.channels - shape.values),
            out.new_empty(count, shape.value_heads, 2, chunk),
            out.new_empty(count, shape.value_heads, dtype=torch.float32),
        )
        launch(
            delta_chunks.solve_chunks, (shape.value_heads, min(32, cdiv(count, 16))), *inputs,
            *solved, step.entries, entries, *shape[:4], depth, LEVELS=chunk.bit_length() - 1,
            PRECISION="ieee" if out.dtype == torch.float32 else None, num_stages=1,
        )  # fmt: skip
        launch(
            delta_chunks.advance_chunks, (cdiv(shape.value_size, columns), shape.value_heads, 2),
            mixed, *solved, out, *where, entries, *shape[:4], shape.history, depth, columns, chunk,
            num_stages=stages,
        )  # fmt: skip

    launch(
        delta_tokens.gated_norm, (count, cdiv(shape.value_heads, 8)), out,
        projected[:, shape.channels :], *weights.norm, WIDTH=projected.shape[1],
        HEADS=shape.value_heads, SIZE=shape.value_size, BLOCK_HEADS=8,
        BLOCK_SIZE=next_power_of_2(shape.value_size),
    )  # fmt: skip
    return out
