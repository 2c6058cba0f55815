"""Finds one layout that holds a rank's columns of several quantised matrices exactly."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from redshard_kernels.quantised import LANES, Scheme
from redshard_server.models.formats.base import Block, Coded
from redshard_server.models.place import Span

_LARGEST_GROUP = 1024


class Layout(NamedTuple):
    scheme: Scheme
    order: Tensor | None = None
    """For each column, its input among this rank's, or -1 if it only fills up a group."""

    def arrange(self, matrix: Coded, block: Block, inputs: Span) -> Block:
        """From the matrix's own scheme and groups to these."""
        codes, scales, zeros = block
        own, scheme, device = matrix.scheme, self.scheme, codes.device
        columns = torch.arange(inputs.size) if self.order is None else self.order
        leaders = columns[:: scheme.group or len(columns)]
        groups = _groups(matrix, inputs)[leaders].to(device)
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        if zeros is None and (scheme.zeros or self.order is not None):
            middle = 2 ** (own.bits - 1) if own.code.startswith("int") else 0
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        if zeros is not None and self.order is not None:
            order = self.order.to(device)
            padding = zeros.repeat_interleave(scheme.group, dim=1)
            codes = torch.where(order < 0, padding, codes[:, order])
        if zeros is not None and _floating(scheme) and not _floating(own):
            zeros = zeros * scales.float()
        return Block(codes, scales, zeros)


def common_layout(matrices: Sequence[Coded], inputs: Span) -> Layout | None:
    scheme = _common_scheme({matrix.scheme for matrix in matrices})
    if scheme is None:
        return None
    if any(_scattered(matrix, inputs) for matrix in matrices):
        first, *others = (_groups(matrix, inputs) for matrix in matrices)
        same = all(torch.equal(first, other) for other in others)
        return _sorted(first, scheme) if same else None
    if not scheme.group:
        return Layout(scheme)
    group = math.gcd(scheme.group, inputs.start, _LARGEST_GROUP)
    return Layout(scheme._replace(group=group)) if group >= LANES else None


def _common_scheme(schemes: set[Scheme]) -> Scheme | None:
    """Integers of any width fit into the widest, once their zero points are spelled out."""
    first = next(iter(schemes))
    same_code = all(scheme.code == first.code for scheme in schemes)
    if not same_code and not all(scheme.code.startswith("int") for scheme in schemes):
        return None
    zeros = first.zeros
    if not same_code or any(scheme.zeros != zeros for scheme in schemes):
        zeros = torch.float32 if any(map(_floating, schemes)) else torch.uint8
    return Scheme(
        max(schemes, key=lambda scheme: scheme.bits).code,
        math.gcd(*(scheme.group for scheme in schemes)),
        reduce(torch.promote_types, (scheme.scales for scheme in schemes)),
        zeros,
    )


def _floating(scheme: Scheme) -> bool:
    return scheme.zeros is not None and scheme.zeros.is_floating_point


def _groups(matrix: Coded, inputs: Span) -> Tensor:
    """The stored group of each of this rank's inputs."""
    if matrix.groups is not None:
        return matrix.groups[inputs.start : inputs.stop]
    return torch.arange(inputs.start, inputs.stop) // (matrix.scheme.group or inputs.whole)


def _scattered(matrix: Coded, inputs: Span) -> bool:
    return matrix.groups is not None and not torch.equal(
        _groups(matrix, inputs), _groups(matrix._replace(groups=None), inputs)
    )


def _sorted(groups: Tensor, scheme: Scheme) -> Layout:
    """Brings each group's inputs together.

    A rank that has only some inputs has a ragged part of every group. Each part is padded to
    whole groups of the size that takes the least memory.
    """
    counts = groups.bincount()
    group_bits = 8 * sum(dtype.itemsize for dtype in (scheme.scales, scheme.zeros) if dtype)
    size = min(
        (2**power for power in range(LANES.bit_length() - 1, _LARGEST_GROUP.bit_length())),
        key=lambda size: -int((-counts // size).sum()) * (size * scheme.bits + group_bits),
    )
    padding = -counts % size
    ordered, inputs = groups.sort(stable=True)
    order = torch.full((len(groups) + int(padding.sum()),), -1)
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ordered]] = inputs
    return Layout(scheme._replace(group=size), order)
