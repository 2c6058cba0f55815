"""A byte for each weight, and a scale for the whole tensor, each row or each block."""

from typing import Any

import msgspec
import torch

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import HEAD, Coded, Format, listed, parse
from redshard_server.models.formats.rows import Rows, Size, read_rows
from redshard_server.models.formats.stored import Stored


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
        # The "inverse" is multiplied all the same.
        scale = "weight_scale" if f"{module}.weight_scale" in stored else "weight_scale_inv"
        if not stored.holds(name := f"{module}.{scale}", not listed(module, self.dense)):
            return None
        scheme, by_row = self.schemes[0], name in stored and stored[name].numel() > 1
        form = Rows(scheme, self.height or int(by_row))
        return read_rows(stored, module, outputs, inputs, form, scale)._replace(scheme=scheme)
