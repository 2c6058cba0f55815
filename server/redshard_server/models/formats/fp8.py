"""A byte for each weight, and a scale for the whole tensor, each row or each block."""

from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import (
    HEAD,
    Block,
    Coded,
    Format,
    count,
    covering,
    listed,
    parse,
)
from redshard_server.models.formats.stored import FLOATS, Stored, upload

Size = Annotated[int, msgspec.Meta(gt=0)]


class _Config(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []


class Fp8(Format):
    def __init__(self, raw: dict[str, Any]) -> None:
        config = parse(raw, _Config)
        self.height, width = config.weight_block_size or (0, 0)
        self.dense = [HEAD, *config.modules_to_not_convert, *config.ignored_layers]
        self.schemes = [Scheme("fp8", width, torch.float32)]

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        name = f"{module}.weight_scale"
        if name not in stored:
            name += "_inv"  # which is multiplied all the same
        if not stored.holds(name, not listed(module, self.dense)):
            return None
        width, height = self.schemes[0].group, self.height
        if not height and name in stored and stored[name].numel() > 1:
            height = 1
        codes = stored.claim(f"{module}.weight", (outputs, inputs), [torch.float8_e4m3fn])
        scales = Scales(stored, name, (outputs, inputs), (height, width))

        def read(rows: slice, columns: slice, device: torch.device) -> Block:
            part = codes.view(torch.uint8)[rows, columns]
            return Block(upload(part, device), scales.read(rows, device))

        return Coded(self.schemes[0], read)


class Scales:
    """One for each block of a matrix. A side of 0 is as long as the matrix's."""

    def __init__(
        self, stored: Stored, name: str, shape: tuple[int, int], block: tuple[int, int]
    ) -> None:
        grid = [count(size, each) for size, each in zip(shape, block, strict=True)]
        self.height = block[0] or shape[0]
        if name in stored and stored[name].ndim < 2:
            stored[name] = stored[name].reshape(-1, 1)
        self.values = stored.claim(name, grid, [*FLOATS, torch.float8_e8m0fnu])
        self.dtype = self.values.dtype if self.values.dtype in FLOATS[:2] else torch.float32

    def read(self, rows: slice, device: torch.device) -> Tensor:
        held, _ = covering(rows, self.height)
        own = torch.arange(rows.start, rows.stop, device=device) // self.height - held.start
        return upload(self.values[held].to(self.dtype), device)[own]
