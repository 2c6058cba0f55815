"""Each of GGML's block types, from its bytes to codes, scales and zeros with the same values.

A decoder takes uint8 (blocks, bytes), and runs on the device.
"""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ4_NL
from torch import Tensor

from redshard_kernels.quantised import Scheme
from redshard_server.models.formats.base import Block

_HALF, _FULL = torch.float16, torch.float32


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives the lowest field of all its bytes, then the next, and so on."""
    runs = data.unflatten(1, (-1, run))
    planes = [runs >> shift for shift in range(0, 8, bits)]
    return torch.stack(planes, dim=2).flatten(1) & ((1 << bits) - 1)


def _half(data: Tensor) -> Tensor:
    return data.flatten().clone().view(_HALF)[:, None]


def _q4_0(data: Tensor) -> Block:
    return Block(_fields(data[:, -16:], 4, 16), _half(data[:, :2]))


def _q4_1(data: Tensor) -> Block:
    return _q4_0(data)._replace(zeros=-_half(data[:, 2:4]))


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, -16:], 4, 16) | _fields(data[:, -20:-16], 1, 1) << 4


def _q5_0(data: Tensor) -> Block:
    return Block(_five_bits(data) + (128 - 16), _half(data[:, :2]))


def _q5_1(data: Tensor) -> Block:
    return _q4_1(data)._replace(codes=_five_bits(data))


def _q8_0(data: Tensor) -> Block:
    return Block(data[:, 2:] ^ 128, _half(data[:, :2]))


def _q2_k(data: Tensor) -> Block:
    both, codes, scale, least = data.split([16, 64, 2, 2], dim=1)
    scales, zeros = _half(scale).float() * (both & 15), _half(least).float() * (both >> 4)
    return Block(_fields(codes, 2, 32), scales, zeros)


def _q3_k(data: Tensor) -> Block:
    high, low, low_scales, high_scales, scale = data.split([32, 64, 8, 4, 2], dim=1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    return Block(codes + (8 - 4), _half(scale) * (scales.float() - 32))


def _q4_k(data: Tensor) -> Block:
    """Eight scales and eight minima have six bits each. The last four of each are in two pieces."""
    first, rest = data[:, 4:12], _fields(data[:, 12:16], 4, 4)
    halves = (first & 63, rest | first >> 6 << 4)
    sixes = torch.cat([half.unflatten(1, (2, 4)) for half in halves], dim=2).float()
    scales, zeros = _half(data[:, :2]) * sixes[:, 0], _half(data[:, 2:4]) * sixes[:, 1]
    return Block(_fields(data[:, -128:], 4, 32), scales, zeros)


def _q5_k(data: Tensor) -> Block:
    low, scales, zeros = _q4_k(data)
    return Block(low | _fields(data[:, 16:48], 1, 32) << 4, scales, zeros)


def _q6_k(data: Tensor) -> Block:
    low, high, scales, scale = data.split([128, 64, 16, 2], dim=1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Block(codes + (128 - 32), _half(scale).float() * scales.view(torch.int8))


def _levels(data: Tensor) -> Tensor:
    """The IQ4 types choose among sixteen signed bytes."""
    return data.new_tensor([level + 128 for level in IQ4_NL.kvalues])[_fields(data, 4, 16).int()]


def _iq4_nl(data: Tensor) -> Block:
    return Block(_levels(data[:, 2:]), _half(data[:, :2]))


def _iq4_xs(data: Tensor) -> Block:
    scale, high, low, codes = data.split([2, 2, 4, 128], dim=1)
    scales = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return Block(_levels(codes), _half(scale) * (scales.float() - 32))


FLOATS = {Kind.F32: _FULL, Kind.F16: _HALF, Kind.BF16: torch.bfloat16}
DECODERS: dict[Kind, tuple[Scheme, Callable[[Tensor], Block]]] = {
    Kind.Q4_0: (Scheme("int4", 32, _HALF), _q4_0),
    Kind.Q4_1: (Scheme("int4", 32, _HALF, _HALF), _q4_1),
    Kind.Q5_0: (Scheme("int8", 32, _HALF), _q5_0),
    Kind.Q5_1: (Scheme("int8", 32, _HALF, _HALF), _q5_1),
    Kind.Q8_0: (Scheme("int8", 32, _HALF), _q8_0),
    Kind.Q2_K: (Scheme("int4", 16, _FULL, _FULL), _q2_k),
    Kind.Q3_K: (Scheme("int4", 16, _FULL), _q3_k),
    Kind.Q4_K: (Scheme("int4", 32, _FULL, _FULL), _q4_k),
    Kind.Q5_K: (Scheme("int8", 32, _FULL, _FULL), _q5_k),
    Kind.Q6_K: (Scheme("int8", 16, _FULL), _q6_k),
    Kind.IQ4_NL: (Scheme("int8", 32, _HALF), _iq4_nl),
    Kind.IQ4_XS: (Scheme("int8", 32, _FULL), _iq4_xs),
}
