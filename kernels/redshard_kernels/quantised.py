"""A quantised matrix in memory: the one layout that every checkpoint format is repacked into.

A row is a series of runs of 16 half-words. Code `16 * plane + i` of a run is in half-word `i`,
`plane` codes up from its lowest bit. So one shift and one mask of a 32-bit word give two
neighbouring codes, each in the place of a 16-bit float, and a plane is one step of a matrix unit.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Code = Literal["int4", "int8", "fp4", "fp8"]
"""Unsigned integers, or the bits of E2M1 or E4M3 floats."""

LANES = 16
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scheme(NamedTuple):
    code: Code
    group: int
    """Neighbours in a row that share a scale: a power of two from 16, or 0 for the whole row."""
    scales: torch.dtype
    """A float type, or uint8 for the E8M0 exponents that stand for `2 ** (byte - 127)`."""
    zeros: torch.dtype | None = None
    """For integer codes. With uint8 a weight is `(code - zero) * scale`, and with a float type it
    is `code * scale - zero`. None is the first with a zero of 8 or 128."""

    @property
    def bits(self) -> int:
        return int(self.code[-1])

    @property
    def name(self) -> str:
        return "-".join(str(part).removeprefix("torch.") for part in self if part is not None)


class Quantised(NamedTuple):
    scheme: Scheme
    columns: int
    words: Tensor
    """int32 (rows, words), with each row padded to whole runs."""
    scales: Tensor
    """(rows, groups). The last group may be short."""
    zeros: Tensor | None
    """Likewise. Where both have 16 bits they share words, as Triton pipelines no narrower load."""
    order: Tensor | None
    """The input that each column multiplies, if not its own. A column that only fills up a group
    names any input, and holds the code for 0."""

    @classmethod
    def empty(
        cls,
        scheme: Scheme,
        rows: int,
        columns: int,
        device: torch.device,
        order: Tensor | None = None,
    ) -> "Quantised":
        def each_group(dtype: torch.dtype) -> Tensor:
            groups = -(-columns // (scheme.group or columns))
            return torch.empty(rows, groups, dtype=dtype, device=device)

        runs = -(-columns * scheme.bits // (16 * LANES))
        words = torch.empty(rows, runs * LANES // 2, dtype=torch.int32, device=device)
        held = torch.int16 if scheme.zeros == torch.uint8 else scheme.zeros
        if held and held.itemsize == scheme.scales.itemsize == 2:
            both = each_group(torch.int32)[..., None]
            scales, zeros = both.view(scheme.scales)[..., 0], both.view(held)[..., 1]
            return cls(scheme, columns, words, scales, zeros, order)
        separate = each_group(held) if held else None
        return cls(scheme, columns, words, each_group(scheme.scales), separate, order)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.columns

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, Tensor))

    def rows(self, start: int, stop: int) -> "Quantised":
        """A view."""
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return self._replace(
            words=self.words[start:stop], scales=self.scales[start:stop], zeros=zeros
        )

    def write(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> None:
        """Packs (rows, columns) of codes, on their own device. The other two may broadcast."""
        bits, planes = self.scheme.bits, 16 // self.scheme.bits
        padded = F.pad(codes.to(torch.uint8), (0, -self.columns % (planes * LANES)))
        parts = padded.reshape(len(codes), -1, planes, LANES).unbind(2)
        if bits == 4:
            parts = (parts[0] | parts[1] << 4, parts[2] | parts[3] << 4)
        self.words.copy_(torch.stack(parts, dim=-1).flatten(1).view(torch.int32))
        self.scales.copy_(scales)
        if self.zeros is not None:
            assert zeros is not None
            self.zeros.copy_(zeros)

    def codes(self) -> Tensor:
        """uint8 (rows, columns), as they were written."""
        parts = self.words.view(torch.uint8).view(len(self.words), -1, LANES, 2).unbind(3)
        if self.scheme.bits == 4:
            parts = (parts[0] & 15, parts[0] >> 4, parts[1] & 15, parts[1] >> 4)
        return torch.stack(parts, dim=2).flatten(1)[:, : self.columns]

    def dequantise(self) -> Tensor:
        """float32 (rows, columns). It multiplies the result of `gather`."""
        code, group = self.scheme.code, self.scheme.group or self.columns
        codes = F.pad(self.codes(), (0, -self.columns % group)).unflatten(1, (-1, group))
        scales = self.scales[..., None].float()
        if self.scales.dtype == torch.uint8:
            scales = torch.exp2(scales - 127)
        if code in ("fp4", "fp8"):
            table = _float_values(code, codes.device)
            values = table.index_select(0, codes.flatten().int()).view_as(codes).mul_(scales)
        elif self.zeros is None:
            values = codes.float().sub_(2 ** (self.scheme.bits - 1)).mul_(scales)
        elif self.zeros.is_floating_point():
            values = codes.float().mul_(scales).sub_(self.zeros[..., None])
        else:
            values = codes.float().sub_(self.zeros[..., None]).mul_(scales)
        weights: Tensor = values.flatten(1)[:, : self.columns]
        return weights

    def gather(self, x: Tensor) -> Tensor:
        """Puts inputs in the order of the columns."""
        return x if self.order is None else x.index_select(1, self.order)


def _float_values(code: Code, device: torch.device) -> Tensor:
    """By code. On the CPU, looking them up is twice as fast as torch's conversion from FP8."""
    if code == "fp4":
        return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=device)
    return torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn).float()
