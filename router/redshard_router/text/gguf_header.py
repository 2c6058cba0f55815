"""The header of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader makes two arrays for each string, which takes it many seconds on a large
vocabulary, and each of our processes reads the header.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from redshard_router.settings import StartupError

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    kind: int
    offset: int
    """From the start of the file."""


class Metadata(dict[str, Any]):
    path: Path

    def __missing__(self, key: str) -> Any:
        raise StartupError(f"{self.path} lacks {key}")


def read_header(path: Path) -> tuple[Metadata, dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(24))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, tensors = _Cursor(data).header()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, ArithmeticError, KeyError, RecursionError, TypeError) as error:
        raise StartupError(f"{path} is damaged or incomplete: its header is unreadable") from error
    metadata.path = path
    return metadata, tensors


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise StartupError(f"{path} is not a GGUF file")
    if struct.unpack_from("<I", start, 4)[0] not in (2, 3):
        raise StartupError(f"{path} is not little-endian GGUF of version 2 or 3")


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 8

    def header(self) -> tuple[Metadata, dict[str, Entry]]:
        tensor_count, key_count = self.numbers("QQ")
        metadata, tensors = Metadata(), {}
        for _ in range(key_count):
            [key] = self.strings(1)
            [metadata[key]] = self.values(self.numbers("I")[0], 1)
        for _ in range(tensor_count):
            [name], [rank] = self.strings(1), self.numbers("I")
            *shape, kind, offset = self.numbers(f"{rank}QIQ")
            tensors[name] = Entry(tuple(reversed(shape)), kind, offset)
        start = self.at + -self.at % metadata.get("general.alignment", 32)
        return metadata, {name: e._replace(offset=start + e.offset) for name, e in tensors.items()}

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        return self.strings(count) if kind == _STRING else self.numbers(f"{count}{_NUMBERS[kind]}")

    def numbers(self, layout: str) -> list[Any]:
        numbers = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return list(numbers)

    def strings(self, count: int) -> list[str]:
        data, end, strings = self.data, self.at, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise OverflowError
            strings.append(data[start:end].decode(errors="replace"))
        self.at = end
        return strings
