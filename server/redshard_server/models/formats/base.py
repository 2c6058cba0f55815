"""What the reader of a format provides."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from redshard_kernels.quantised import Code, Scheme
from redshard_router.settings import StartupError
from redshard_server.models.formats.stored import Stored, upload

T = TypeVar("T")

HEAD = "lm_head"
INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}


class Block(NamedTuple):
    """Some rows of a quantised matrix, on the device."""

    codes: Tensor
    """uint8 (rows, the columns that were asked for)"""
    scales: Tensor
    """(rows, all groups of a stored row)"""
    zeros: Tensor | None = None


class Coded(NamedTuple):
    """A quantised matrix of (outputs, inputs) in a file."""

    scheme: Scheme
    """Here the group may have any size."""
    read: Callable[[slice, slice, torch.device], Block]
    """Takes rows and columns. Several threads call it at once."""
    groups: Tensor | None = None
    """The group of each input, where groups may be scattered."""


class Format:
    """Unquantised weights, and the base of the other formats."""

    schemes: Sequence[Scheme] = ()
    """Those that the config announces. The type of their scales is the files' to say."""

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        """Claims a module's tensors, unless the module is unquantised."""
        return None

    def experts(
        self, stored: Stored, name: str, shape: tuple[int, int, int], picks: list[tuple[int, slice]]
    ) -> list[Coded] | None:
        """The same for (experts, outputs, inputs) in one. A pick is some rows of one expert."""
        return None


def parse(config: dict[str, Any], kind: type[T]) -> T:
    given = {key: value for key, value in config.items() if value is not None}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the checkpoint's quantisation config: {error}") from error


def unsupported(what: str) -> StartupError:
    return StartupError(f"the checkpoint uses {what}, which is not supported")


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise StartupError(f"the checkpoint's quantisation config: {pattern!r}: {error}") from error


def listed(module: str, names: Iterable[str]) -> bool:
    """Whether one of `names` is some whole parts of the module's dotted name."""
    return any(f".{name}." in f".{module}." for name in names)


def count(size: int, each: int) -> int:
    """How many pieces of `each` cover `size`, where 0 stands for all of it."""
    return -(-size // (each or size))


def covering(part: slice, each: int) -> tuple[slice, slice]:
    """The pieces of `each` that hold `part`, and where it lies in them."""
    first = part.start // each
    offset = first * each
    return slice(first, -(-part.stop // each)), slice(part.start - offset, part.stop - offset)


def unpack(
    words: Tensor,
    bits: int,
    rows: slice,
    fields: slice,
    device: torch.device,
    order: list[int] | None = None,
    plus: int = 0,
) -> Tensor:
    """uint8 fields from rows of words that hold them lowest first, or else in `order`.

    `plus` is first added to each whole word.
    """
    held, within = covering(fields, words.itemsize * 8 // bits)
    words = upload(words[rows, held], device)
    values = (words + plus if plus else words).flatten().contiguous().view(torch.uint8)
    if bits == 4:
        values = torch.stack((values & 15, values >> 4), dim=1)
    if order:
        values = values.view(-1, len(order))[:, upload(torch.tensor(order), device)]
    return values.reshape(len(words), -1)[:, within]
