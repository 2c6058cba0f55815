"""Hands out a model's tensors empty, by checkpoint name, and then fills them from its files.

Declaring first lets a bad checkpoint be refused before any reading, and lets kernels compile
against the real tensors while they are being filled.
"""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import call
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised
from redshard_kernels.types import Norm
from redshard_router.settings import QuantizeName, Settings, StartupError
from redshard_server.models.formats.base import HEAD, Coded, Format
from redshard_server.models.formats.columns import Layout, common_layout
from redshard_server.models.formats.detect import read_format
from redshard_server.models.formats.fused import Fused
from redshard_server.models.formats.rounding import rounded_scheme
from redshard_server.models.formats.stack import Source, Stack
from redshard_server.models.formats.stored import Stored, open_checkpoint
from redshard_server.models.place import Span
from redshard_server.models.weight_files import some

log = logging.getLogger(__name__)

_READERS = 8
_LARGEST_UNIT = 64
"""A cut inside a larger group costs a few more scales, which is less than uneven shares do."""

Parts = Sequence[tuple[str, Span]]
"""Rows of named tensors, to be stacked in this order. A name may repeat."""


class Declared(NamedTuple):
    parts: Parts
    inputs: Span


def open_weights(
    folder: Path, settings: Settings, dtype: torch.dtype, device: torch.device
) -> "Weights":
    """On the meta device, the config is enough."""
    format = read_format(folder)
    tensors = open_checkpoint(folder, optional=device.type == "meta")
    return Weights(tensors, dtype, device, format, settings.quantize)


class Weights:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        format: Format | None = None,
        quantize: QuantizeName | None = None,
    ) -> None:
        self.stored, self.dtype, self.device = Stored(tensors), dtype, device
        self.format = format or Format()
        schemes = self.format.schemes
        if quantize and schemes and all(scheme.code != quantize for scheme in schemes):
            raise StartupError(
                f"--quantize {quantize} needs an unquantised checkpoint, "
                f"and this one is already {schemes[0].code}"
            )
        self.rounding = rounded_scheme(quantize) if quantize and not schemes else None
        groups = [s.group or _LARGEST_UNIT for s in ([self.rounding] if self.rounding else schemes)]
        self.unit = min(max(groups, default=1), _LARGEST_UNIT)
        """Ranks should split the inputs of a product at multiples of this."""
        self.linears: list[Declared] = []
        """By `Linear.key`."""
        self.nbytes = 0
        self._stacks: list[Stack] = []
        self._expanded: set[str] = set()

    def tensor(self, parts: Parts, *rest: Span, dtype: torch.dtype | None = None) -> Tensor:
        """Floats, however they are stored."""
        sources = [(self._source(name, rows, *rest), rows) for name, rows in parts]
        return self._floats(sources, rest, dtype)

    def linear(
        self,
        parts: Parts,
        inputs: Span,
        bias: bool = False,
        quantize: bool = True,
        experts: int = 1,
    ) -> Linear:
        """`parts` names modules. Where ranks split the inputs, only the first has the bias.

        Without `quantize` it is quantised only if the files say so, as is the head. If the parts
        belong to several `experts` in turn, each may have an order of inputs of its own.
        """
        source = self._source if quantize or self.stored else self._dense
        sources = [(source(f"{name}.weight", rows, inputs), rows) for name, rows in parts]
        biases = self.tensor([(f"{name}.bias", rows) for name, rows in parts]) if bias else None
        quantize = quantize and not parts[0][0].endswith(HEAD)
        return self._linear(Declared(parts, inputs), sources, biases, quantize, experts)

    def experts(
        self,
        name: str,
        count: int,
        rows: Span,
        inputs: Span,
        bias: bool = False,
        halves: bool = False,
        interleaved: bool = False,
        transposed: bool = True,
    ) -> Linear:
        """Each expert's `rows` in turn, from one tensor of (experts, outputs, inputs).

        An expert gives `rows` of both its `halves`, or if `interleaved`, of its even outputs and
        then of its odd ones. Unquantised, the last two dimensions may be stored `transposed`.
        """
        fused = Fused(name, count, rows.whole, halves, interleaved)
        matrices = fused.matrices(self.stored, self.format, inputs.whole, transposed)
        biases = (
            self._floats([(each, rows) for each in fused.biases(self.stored)]) if bias else None
        )
        declared = Declared([(name, rows)] * len(matrices), inputs)
        return self._linear(declared, [(matrix, rows) for matrix in matrices], biases)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.tensor([(f"{name}.weight", Span.all(size))]), eps)

    def has(self, name: str) -> bool:
        """Also true of a module's `weight` that its format stores under other names."""
        module = name.removesuffix("weight")
        return any(each in self.stored for each in (name, f"{module}qweight", f"{name}_packed"))

    def ignore(self, *prefixes: str) -> None:
        """Stored tensors whose names start so need no place in the model."""
        self.stored.skip(*(name for name in self.stored if name.startswith(prefixes)))

    def redundant(self, name: str, original: str) -> bool:
        """Whether `name` is absent, or only repeats `original`. If so, it will not be loaded."""
        if name in self.stored:
            copy, first = self.stored[name], self.stored[original]
            if copy.dtype != first.dtype or not torch.equal(copy, first):
                return False
            self.stored.skip(name)
        return True

    def check(self, whole: bool = True) -> None:
        """If the `whole` model was declared, nothing stored may be left over."""
        if self.stored or self.device.type != "meta":
            self.stored.check(whole)

    def fill(self) -> None:
        codes = {stack.layout.scheme.code for stack in self._stacks if stack.layout}
        log.info("Weights: %.1f GiB, %s", self.nbytes / 2**30, some(codes) or "unquantised")
        if self._expanded:
            log.warning(
                "No one quantised layout holds the parts of %s, so they take the memory of floats",
                some(self._expanded),
            )
        with (
            tqdm(desc="Loading weights", total=self.nbytes, unit="B", unit_scale=True) as progress,
            ThreadPoolExecutor(_READERS) as pool,
        ):
            for size in pool.map(call, (each for s in self._stacks for each in s.pieces())):
                progress.update(size)
        self.stored, self._stacks = Stored({}), []  # unmaps the files, and lets go of the targets

    def _source(self, name: str, rows: Span, *rest: Span) -> Source:
        module, _, kind = name.rpartition(".")
        coded = None
        if kind == "weight" and len(rest) == 1:
            coded = self.format.matrix(self.stored, module, rows.whole, rest[0].whole)
        return coded or self._dense(name, rows, *rest)

    def _dense(self, name: str, rows: Span, *rest: Span) -> Source:
        return self.stored.claim(name, [span.whole for span in (rows, *rest)])

    def _linear(
        self,
        declared: Declared,
        sources: Sequence[tuple[Source, Span]],
        biases: Tensor | None,
        quantize: bool = True,
        experts: int = 1,
    ) -> Linear:
        name, inputs = declared.parts[0][0], declared.inputs
        if not inputs.size:
            raise StartupError(f"{name} is too small to share among so many GPUs")
        layout = Layout(self.rounding) if self.rounding and quantize else None
        if coded := [source for source, _ in sources if isinstance(source, Coded)]:
            layout = common_layout(coded, inputs, experts) if len(coded) == len(sources) else None
            if layout is None:
                self._expanded.add(name)
        weight = self._declare(Stack(sources, [inputs], layout, self.dtype, self.device))
        self.linears.append(declared)
        return Linear(weight, None if inputs.start else biases, len(self.linears) - 1)

    def _floats(
        self,
        sources: Sequence[tuple[Source, Span]],
        rest: Sequence[Span] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        target = self._declare(Stack(sources, rest, None, dtype or self.dtype, self.device))
        assert isinstance(target, Tensor)
        return target

    def _declare(self, stack: Stack) -> Tensor | Quantised:
        self._stacks.append(stack)
        self.nbytes += stack.target.nbytes
        return stack.target
