"""Request state on the device: one row for each running request."""

from typing import NamedTuple

import torch
from torch import Tensor

from redshard_kernels.types import PAGE_SIZE

# The words of a row's settings. Those before TOP_K are float32.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = range(6)
TOP_K, SEED_LOW, SEED_HIGH, BIASED, MASKED_UNTIL = range(6, 11)
SETTINGS = 11

UNDRAWN = -2
"""Stands after a wrong draft, where no token is drawn."""


class Picks(NamedTuple):
    """A round of sampling, with an int32 for each line of logits.

    A row has one line, and after it one more for each of the drafts that end its computed tokens.
    """

    rows: Tensor
    """Padding is -1."""
    drafts: Tensor
    """On a row's first line, how many it has."""
    places: Tensor
    """How many of them come before the token that this line draws."""
    masked: Tensor
    """Its line of `masks`, or -1."""
    masks: Tensor
    """Each line is laid out as `Rows.mask` is."""

    @classmethod
    def plain(cls, rows: Tensor) -> "Picks":
        zeros = torch.zeros_like(rows)
        return cls(rows, zeros, zeros, zeros - 1, zeros[None])


class Rows:
    """Every field is a band of columns in one matrix, so a single scatter updates any of them."""

    def __init__(
        self, count: int, max_length: int, vocab: int, device: torch.device, groups: int = 1
    ) -> None:
        pages, mask = -(-max_length // PAGE_SIZE // 16) * 16, -(-vocab // 32)
        widths = [2, SETTINGS, groups * pages, max_length, vocab, vocab, mask]
        aligned = [-(-width // 16) * 16 for width in widths]
        self.matrix = torch.zeros(count, sum(aligned), dtype=torch.int32, device=device)
        self.stride = sum(aligned)
        bands = self.matrix.split(aligned, dim=1)
        fields = [band[:, :width] for band, width in zip(bands, widths, strict=True)]
        self.computed: Tensor = fields[0][:, :1]
        """How many tokens have their keys and values stored."""
        self.state: Tensor = fields[0][:, 1:]
        """Its slot of recurrent state."""
        self.settings: Tensor = fields[1]
        self.pages: Tensor = fields[2].unflatten(1, (groups, pages))
        """A page table for each group of layers."""
        self.tokens: Tensor = fields[3]
        self.seen: Tensor = fields[4]
        """By token id: twice its count in the output, plus 1 if it is in the prompt. Only the rows
        that have a penalty keep this true."""
        self.bias: Tensor = fields[5]
        """By token id, as float32. It counts if the row is BIASED."""
        self.mask: Tensor = fields[6]
        """A bit for each token id: 1 allows it. It counts at positions below MASKED_UNTIL."""

    def index(self, field: Tensor, row: int) -> int:
        """Where a row's field begins in the flattened matrix."""
        return row * self.stride + int(field.storage_offset())
