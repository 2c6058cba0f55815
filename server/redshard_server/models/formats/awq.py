"""AWQ: words that run across the outputs, each with its even fields before its odd ones."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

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
    listed,
    parse,
    unpack,
    unsupported,
)
from redshard_server.models.formats.stored import Stored, upload

_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_OLD_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}

PackMethod = Literal["reorder", "order"]


class Across(NamedTuple):
    scheme: Scheme
    reordered: bool
    signed: bool
    """Codes and zero points are in two's complement."""


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str = ""
    format: str = "gemm"
    backend: str = "autoawq"
    modules_to_not_convert: list[str] = []
    zero_point: bool = True
    pack_method: PackMethod | None = None
    """Only Quark writes this. Its codes are signed where it says that there is no zero point."""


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
        signed = config.pack_method is not None and not config.zero_point
        self.form = Across(self.schemes[0], config.pack_method != "order", signed)

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        if not stored.holds(f"{module}.qweight", not listed(module, self.dense)):
            return None
        names = [f"{module}.{part}" for part in ("qweight", "scales", "qzeros")]
        return read_across(stored, names, outputs, inputs, self.form)


def read_across(
    stored: Stored, names: Sequence[str], outputs: int, inputs: int, form: Across
) -> Coded:
    """`names` are those of the codes, the scales and the zero points."""
    groups, across = count(inputs, form.scheme.group), count(outputs, 8)
    words = stored.claim(names[0], (inputs, across), [torch.int32])
    scales = stored.claim(names[1], (groups, outputs))
    zeros = stored.claim(names[2], (groups, across), [torch.int32])

    def read(rows: slice, columns: slice, device: torch.device) -> Block:
        def fields(packed: Tensor, down: slice) -> Tensor:
            held = unpack(packed, 4, down, rows, device, _ORDER if form.reordered else None).T
            return held ^ 8 if form.signed else held

        return Block(
            fields(words, columns), upload(scales.T[rows], device), fields(zeros, slice(None))
        )

    return Coded(form.scheme._replace(scales=scales.dtype), read)
