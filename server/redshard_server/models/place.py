"""Which part of a model one process holds, and how it joins its results to the others'."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from redshard_kernels.types import Heads


class Span(NamedTuple):
    """Part of one dimension of a stored tensor."""

    whole: int
    start: int
    stop: int

    @classmethod
    def all(cls, whole: int) -> "Span":
        return cls(whole, 0, whole)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Span":
        return Span(self.whole * factor, self.start * factor, self.stop * factor)

    def within(self, whole: int, offset: int) -> "Span":
        """The same part, where it is stored `offset` into something larger."""
        return Span(whole, offset + self.start, offset + self.stop)


@dataclass(frozen=True)
class Place:
    """Ranks share each layer's matrices, and stages share the layers."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    group: "dist.ProcessGroup | None" = None
    """The ranks of this stage."""

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        return range(count * self.stage // self.stages, count * (self.stage + 1) // self.stages)

    def share(self, whole: int, unit: int = 1) -> Span:
        """This rank's part, cut at multiples of `unit`."""
        units = -(-whole // unit)
        start, stop = (units * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return Span(whole, start, min(stop, whole))

    def head_spans(self, heads: Heads) -> tuple[Span, Span]:
        """This rank's query heads and KV heads. Ranks that outnumber the KV heads repeat them."""
        own = self.share(heads.query)
        return own, Span(heads.kv, own.start // heads.group, -(-own.stop // heads.group))

    def heads(self, heads: Heads) -> Heads:
        queries, kv = self.head_spans(heads)
        return Heads(queries.size, kv.size, heads.size)

    def sum(self, x: Tensor) -> None:
        if self.ranks > 1:
            dist.all_reduce(x, group=self.group)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's matrix, side by side. They have one shape."""
        parts = list(x.new_empty(self.ranks, *x.shape))
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return torch.cat(parts, dim=1)

    @contextmanager
    def adding_to(self, x: Tensor) -> Iterator[None]:
        """Inside, each rank adds its part of a sum to `x`. Afterwards all have the whole."""
        if self.rank:
            x.zero_()
        yield
        self.sum(x)
