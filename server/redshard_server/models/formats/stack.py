"""Rows of stored tensors, stacked into one on the device a piece at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from redshard_kernels.quantised import Quantised
from redshard_server.models.formats.base import Block, Coded
from redshard_server.models.formats.columns import Layout
from redshard_server.models.formats.rounding import quantise
from redshard_server.models.formats.stored import upload
from redshard_server.models.place import Span

_PIECE_WEIGHTS = {"cuda": 1 << 24, "cpu": 1 << 19}

Source = Tensor | Coded


class Stack:
    """With a layout it is quantised, and without one it holds floats, whatever its sources are."""

    def __init__(
        self,
        parts: Sequence[tuple[Source, Span]],
        rest: Sequence[Span],
        layout: Layout | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.parts, self.rest, self.layout, self.device = parts, rest, layout, device
        self.rows, sizes = sum(rows.size for _, rows in parts), [span.size for span in rest]
        self.target: Tensor | Quantised
        if layout is None:
            self.target = torch.empty(self.rows, *sizes, dtype=dtype, device=device)
        elif layout.order is None:
            self.target = Quantised.empty(layout.scheme, self.rows, sizes[0], device)
        else:
            order = layout.order.clamp(min=0).to(device, torch.int32)
            self.target = Quantised.empty(layout.scheme, self.rows, order.shape[-1], device, order)

    def pieces(self) -> Iterator[Callable[[], int]]:
        """Each fills some rows, and returns about how many bytes those hold."""
        step = -(-_PIECE_WEIGHTS[self.device.type] // math.prod(span.size for span in self.rest))
        at = 0
        for source, rows in self.parts:
            for start in range(rows.start, rows.stop, step):
                stop = min(start + step, rows.stop)
                yield partial(self._fill, source, slice(start, stop), at)
                at += stop - start

    def _fill(self, source: Source, rows: slice, at: int) -> int:
        target, size = self.target, rows.stop - rows.start
        if isinstance(target, Tensor):
            target[at : at + size] = self._values(source, rows)
        elif self.layout and isinstance(source, Coded):
            block = self._arranged(source, rows, self.layout.at(at, self.rows))
            target.rows(at, at + size).write(*block)
        else:
            target.rows(at, at + size).write(*quantise(self._values(source, rows), target.scheme))
        if self.device.type == "cuda":  # or pinned copies could pile up on the host
            torch.cuda.current_stream(self.device).synchronize()
        return int(target.nbytes * (at + size) // self.rows - target.nbytes * at // self.rows)

    def _arranged(self, source: Coded, rows: slice, layout: Layout) -> Block:
        (inputs,) = self.rest
        block = source.read(rows, slice(inputs.start, inputs.stop), self.device)
        return layout.arrange(source, block, inputs)

    def _values(self, source: Source, rows: slice) -> Tensor:
        if isinstance(source, Tensor):
            rest = (slice(span.start, span.stop) for span in self.rest)
            return upload(source[rows, *rest], self.device)
        scheme = source.scheme._replace(group=1)  # which fits any grouping
        block = self._arranged(source, rows, Layout(scheme))
        held = Quantised.empty(scheme, len(block.codes), self.rest[0].size, self.device)
        held.write(*block)
        return held.dequantise()
