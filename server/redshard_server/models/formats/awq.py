"""AWQ: words that run across the outputs, each with its even fields before its odd ones."""

from typing import Any

import msgspec
import torch

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import (
    HEAD,
    Block,
    Coded,
    Format,
    count,
    listed,
    parse,
    unpack,
    unsupported,
)
from redshard_server.models.formats.stored import Stored, upload

_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_OLD_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str = ""
    format: str = "gemm"
    backend: str = "autoawq"
    modules_to_not_convert: list[str] = []


class Awq(Format):
    def __init__(self, raw: dict[str, Any]) -> None:
        config = parse({_OLD_SPELLINGS.get(key, key): value for key, value in raw.items()}, _Config)
        layout = "llm-awq" if config.backend == "llm-awq" else config.version or config.format
        if layout.lower() != "gemm":
            raise unsupported(f"AWQ in the {layout} layout")
        if config.bits != 4:
            raise unsupported(f"AWQ with {config.bits} bits")
        self.dense = [HEAD, *config.modules_to_not_convert]
        self.schemes = [Scheme("int4", max(config.group_size, 0), torch.float16, torch.uint8)]

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        if not stored.holds(f"{module}.qweight", not listed(module, self.dense)):
            return None
        groups, across = count(inputs, self.schemes[0].group), count(outputs, 8)
        words = stored.claim(f"{module}.qweight", (inputs, across), [torch.int32])
        scales = stored.claim(f"{module}.scales", (groups, outputs))
        zeros = stored.claim(f"{module}.qzeros", (groups, across), [torch.int32])

        def read(rows: slice, columns: slice, device: torch.device) -> Block:
            return Block(
                unpack(words, 4, columns, rows, device, _ORDER).T,
                upload(scales.T[rows], device),
                unpack(zeros, 4, slice(None), rows, device, _ORDER).T,
            )

        return Coded(self.schemes[0]._replace(scales=scales.dtype), read)
