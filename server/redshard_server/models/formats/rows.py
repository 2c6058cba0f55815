"""A matrix stored row by row, with a scale for the whole, or for each row, group or block."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import Block, Coded, count, covering, unpack
from redshard_server.models.formats.stored import FLOATS, Stored, upload

Size = Annotated[int, msgspec.Meta(gt=0)]


class Rows(NamedTuple):
    scheme: Scheme
    height: int
    """Of the rows that share a scale, or 0 for all."""
    packed: bool = False
    """Codes are unsigned fields of words, and not signed bytes."""


def read_rows(
    stored: Stored, module: str, outputs: int, inputs: int, form: Rows, scale: str = "weight_scale"
) -> Coded:
    (scheme, height, packed), name = form, f"{module}.weight"
    bits, groups, middle = scheme.bits, count(inputs, scheme.group), 2 ** (scheme.bits - 1)
    scales = _Scales(stored, f"{module}.{scale}", (outputs, inputs), (height, scheme.group))
    if packed:
        words = stored.claim(f"{name}_packed", (outputs, count(inputs, 32 // bits)), [torch.int32])
    else:
        byte = torch.float8_e4m3fn if scheme.code == "fp8" else torch.int8
        words = stored.claim(name, (outputs, inputs), [byte])

    points, zeros = f"{name}_zero_point", None
    if scheme.zeros is None:
        if points in stored and not stored[points].float().any():
            stored.skip(points)
    elif points in stored and stored[points].dtype == torch.int8:
        zeros = _claim_grid(stored, points, (outputs, groups), [torch.int8])
    else:
        zeros = stored.claim(points, (count(outputs, 32 // bits), groups), [torch.int32])
    stored.skip(f"{name}_shape")

    def read(rows: slice, columns: slice, device: torch.device) -> Block:
        if packed:
            codes = unpack(words, bits, rows, columns, device)
        else:
            codes = upload(words.view(torch.uint8)[rows, columns], device)
            codes = codes if scheme.code == "fp8" else codes + middle
        block = Block(codes, scales.read(rows, device))
        if zeros is None:
            return block
        if zeros.dtype == torch.int8:
            return block._replace(zeros=upload(zeros.view(torch.uint8)[rows], device) + middle)
        return block._replace(zeros=unpack(zeros.T, bits, slice(None), rows, device).T)

    scattered = stored.groups(f"{name}_g_idx", inputs, groups)
    return Coded(scheme._replace(scales=scales.dtype), read, scattered)


class _Scales:
    """One for each block of a matrix. A side of 0 is as long as the matrix's."""

    def __init__(
        self, stored: Stored, name: str, shape: tuple[int, int], block: tuple[int, int]
    ) -> None:
        grid = [count(size, each) for size, each in zip(shape, block, strict=True)]
        self.height = block[0] or shape[0]
        self.values = _claim_grid(stored, name, grid, [*FLOATS, torch.float8_e8m0fnu])
        self.dtype = self.values.dtype if self.values.dtype in FLOATS[:2] else torch.float32

    def read(self, rows: slice, device: torch.device) -> Tensor:
        held, _ = covering(rows, self.height)
        own = torch.arange(rows.start, rows.stop, device=device) // self.height - held.start
        return upload(self.values[held].to(self.dtype), device)[own]


def _claim_grid(
    stored: Stored, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> Tensor:
    """One value, or one for each row, may be stored with fewer dimensions."""
    if name in stored and stored[name].ndim < 2:
        stored[name] = stored[name].reshape(-1, 1)
    return stored.claim(name, shape, dtypes)
