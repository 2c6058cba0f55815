"""Finds one layout that holds a rank's columns of several quantised matrices exactly."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from redshard_kernels.quantised import LANES, Scheme
from redshard_server.models.formats.base import Block, Coded
from redshard_server.models.formats.stored import upload
from redshard_server.models.place import Span

_SIZES = [LANES << power for power in range(7)]
"""Of groups."""


class Layout(NamedTuple):
    scheme: Scheme
    order: Tensor | None = None
    """For each column, its input among this rank's, or -1 if it only fills up a group.

    Where experts differ in it, it has a row for each.
    """

    def at(self, row: int, rows: int) -> "Layout":
        """That of one of a stack's rows."""
        if self.order is None or self.order.ndim == 1:
            return self
        return self._replace(order=self.order[row * len(self.order) // rows])

    def arrange(self, matrix: Coded, block: Block, inputs: Span) -> Block:
        """From the matrix's own scheme and groups to these."""
        codes, scales, zeros = block
        own, scheme, device = matrix.scheme, self.scheme, codes.device
        columns = torch.arange(inputs.size) if self.order is None else self.order
        leaders = columns[:: scheme.group or len(columns)]
        groups = upload(_groups(matrix, inputs)[leaders], device)
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        if zeros is None and (scheme.zeros or self.order is not None):
            middle = 2 ** (own.bits - 1) if own.code.startswith("int") else 0
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        if zeros is not None and self.order is not None:
            order = upload(self.order, device)
            padding = zeros.repeat_interleave(scheme.group, dim=1)
            codes = torch.where(order < 0, padding, codes[:, order])
        if zeros is not None and _floating(scheme) and not _floating(own):
            zeros = zeros * scales.float()
        return Block(codes, scales, zeros)


def common_layout(matrices: Sequence[Coded], inputs: Span, experts: int) -> Layout | None:
    """The matrices belong to each of so many `experts` in turn."""
    scheme = _common_scheme({matrix.scheme for matrix in matrices})
    if scheme is None:
        return None
    if any(_scattered(matrix, inputs) for matrix in matrices):
        groups = torch.stack([_groups(matrix, inputs) for matrix in matrices])
        groups = groups.unflatten(0, (experts, -1))
        return _sorted(groups[:, 0], scheme) if (groups == groups[:, :1]).all() else None
    if not scheme.group:
        return Layout(scheme)
    group = math.gcd(scheme.group, inputs.start, _SIZES[-1])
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
    """Brings each group's inputs together, from (experts, inputs) of groups.

    A rank that has only some inputs has a ragged part of every group. Each part is padded to
    whole groups of the size that takes the least memory.
    """
    counts = torch.stack([own.bincount(minlength=int(groups.max()) + 1) for own in groups])
    group_bits = 8 * sum(dtype.itemsize for dtype in (scheme.scales, scheme.zeros) if dtype)

    def columns(size: int) -> int:
        return int((counts + -counts % size).sum(1).max())

    size = min(_SIZES, key=lambda size: columns(size) * (scheme.bits + group_bits / size))
    padding = -counts % size
    ordered, inputs = groups.sort(stable=True)
    places = torch.arange(groups.shape[1]) + (padding.cumsum(1) - padding).gather(1, ordered)
    order = torch.full((len(groups), columns(size)), -1).scatter_(1, places, inputs)
    return Layout(scheme._replace(group=size), order[0] if (order == order[0]).all() else order)
