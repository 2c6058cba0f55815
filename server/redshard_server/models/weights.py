"""Hands out a model's tensors empty, by checkpoint name, and then fills them from safetensors.

Declaring first lets a bad checkpoint be refused before any reading, and lets kernels compile
against the real tensors while they are being filled.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from redshard_kernels.linear import Linear
from redshard_kernels.types import Norm
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import read_json
from redshard_server.models.place import Span

_PIECE_BYTES = 32 << 20
_READERS = 8
_FLOATS = ("F64", "F32", "F16", "BF16")

Parts = Sequence[tuple[str, Span]]
"""Rows of named tensors, to be stacked in this order. A name may repeat."""


class Piece(NamedTuple):
    name: str
    spans: tuple[Span, ...]
    """One for each dimension of the stored tensor."""
    target: Tensor


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def open_checkpoint(folder: Path) -> dict[str, Any]:
    """Each tensor's name, and the open file that holds it."""
    index, listed = folder / "model.safetensors.index.json", {}
    if index.exists():
        listed = read_json(index, _Index).weight_map
    names = sorted(set(listed.values())) or ["model.safetensors"]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise StartupError(f"{folder} lacks {_some(missing)}")
    stored: dict[str, Any] = {}
    for name in names:
        try:
            file = safe_open(folder / name, "pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{folder / name} is damaged or incomplete: {error}") from error
        stored |= {key: file for key in list(file.keys()) if listed.get(key, name) == name}
    return stored


def open_weights(
    folder: Path, settings: Settings, dtype: torch.dtype, device: torch.device
) -> "Weights":
    return Weights(open_checkpoint(folder), dtype, device)


class Weights:
    unit = 1
    """Ranks may split the inputs of a product only at multiples of this."""

    def __init__(self, stored: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        self.stored, self.dtype, self.device = stored, dtype, device
        self.declared: list[Piece] = []
        self.nbytes = 0

    def tensor(self, parts: Parts, *rest: Span, dtype: torch.dtype | None = None) -> Tensor:
        sizes = [rows.size for _, rows in parts]
        shape = (sum(sizes), *(span.size for span in rest))
        whole = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        for (name, rows), target in zip(parts, whole.split(sizes), strict=True):
            self.declared.append(Piece(name, (rows, *rest), target))
        self.nbytes += whole.nbytes
        return whole

    def linear(self, parts: Parts, inputs: Span, bias: bool = False) -> Linear:
        """`parts` names modules. Where ranks split the inputs, only the first has the bias."""
        weight = self.tensor([(f"{name}.weight", rows) for name, rows in parts], inputs)
        biases = self.tensor([(f"{name}.bias", rows) for name, rows in parts]) if bias else None
        return Linear(weight, None if inputs.start else biases)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.tensor([(f"{name}.weight", Span.all(size))]), eps)

    def redundant(self, name: str, original: str) -> bool:
        """Whether `name` is absent, or only repeats `original`. If so, it will not be loaded."""
        if name in self.stored:
            if not torch.equal(self._read(name), self._read(original)):
                return False
            self.stored = {key: file for key, file in self.stored.items() if key != name}
        return True

    def check(self, whole: bool = True) -> None:
        """If the `whole` model was declared, nothing stored may be left over."""
        names = {piece.name for piece in self.declared}
        if missing := names - self.stored.keys():
            raise StartupError(f"the checkpoint has no weights for {_some(missing)}")
        unused = self.stored.keys() - names if whole else set()
        if unused := {name for name in unused if not name.endswith("rotary_emb.inv_freq")}:
            raise StartupError(f"config.json describes a model with no place for {_some(unused)}")
        for name, spans, _ in self.declared:
            source, shape = self.stored[name].get_slice(name), [span.whole for span in spans]
            if source.get_shape() != shape:
                raise StartupError(
                    f"{name} has shape {source.get_shape()}, but config.json implies {shape}"
                )
            if source.get_dtype() not in _FLOATS:
                raise StartupError(f"{name} is stored as {source.get_dtype()}, not supported")

    def fill(self) -> None:
        with (
            tqdm(desc="Loading weights", total=self.nbytes, unit="B", unit_scale=True) as progress,
            ThreadPoolExecutor(_READERS) as pool,
        ):
            for size in pool.map(self._fill, self.declared):
                progress.update(size)
        self.stored, self.declared = {}, []  # unmaps the files, and lets packing free its input

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = self.stored[name].get_tensor(name)
        return tensor

    def _fill(self, piece: Piece) -> int:
        name, spans, target = piece
        part = self._read(name)[tuple(slice(span.start, span.stop) for span in spans)]
        rows = max(1, _PIECE_BYTES * len(target) // max(1, target.nbytes))
        for source, to in zip(part.split(rows), target.split(rows), strict=True):
            to.copy_(source.contiguous().pin_memory() if to.is_cuda else source)
        return target.nbytes


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
