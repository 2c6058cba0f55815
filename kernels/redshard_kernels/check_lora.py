"""Compares the adapters' kernels with their twin on the device."""

import numpy as np
import torch

from redshard_kernels.check import worst_error
from redshard_kernels.lora import BOOST, Bank, Tiles, TorchLora, tile_table
from redshard_kernels.twins import TorchOps

_RANKS, _INPUTS, _SIZES = (16, 32), 328, (40, 40)


def lora_error(lora: TorchLora, dtype: torch.dtype, device: torch.device, count: int) -> float:
    """Tokens take turns between two adapters and none."""
    generator = torch.Generator(device).manual_seed(0)
    slots, rank, outputs = len(_RANKS), max(_RANKS), sum(_SIZES)
    x, a, b, total = (
        (torch.randn(shape, generator=generator, device=device) * scale).to(dtype)
        for shape, scale in [
            ((count, _INPUTS), 1),
            ((slots, len(_SIZES), rank, _INPUTS), 0.05),
            ((slots, rank, outputs), 0.2 * BOOST),
            ((count, outputs), 1),
        ]
    )
    table = tile_table(1 - np.arange(count, dtype=np.int32) % 3, _RANKS)
    tiles = Tiles(torch.from_numpy(table).to(device))

    def run(each: TorchLora, precision: torch.dtype) -> list[torch.Tensor]:
        operands = x.to(precision), Bank(a.to(precision), b.to(precision), _SIZES), tiles
        each.add(*operands, added := total.to(precision, copy=True))
        return [added, each.gated(*operands, total.to(precision, copy=True), "silu")]

    return worst_error(run(lora, dtype), run(TorchLora(TorchOps()), torch.float32))
