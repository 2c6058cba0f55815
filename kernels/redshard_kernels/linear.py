"""A weight matrix, and its products in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.quantised import Quantised
from redshard_kernels.tuning import Shape


class Linear(NamedTuple):
    weight: Tensor | Quantised
    """(outputs, inputs)"""
    bias: Tensor | None = None
    key: int = -1
    """Names the matrix to whoever wraps its products."""

    @property
    def shape(self) -> Shape:
        layout = self.weight.scheme.name if isinstance(self.weight, Quantised) else "dense"
        return Shape(layout, *self.weight.shape)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def nbytes(self) -> int:
        """What a product reads."""
        if isinstance(self.weight, Quantised):
            return self.weight.nbytes
        return self.weight.numel() * self.weight.itemsize

    def rows(self, start: int, stop: int) -> "Linear":
        """A view of some outputs."""
        weight, bias = self.weight, self.bias
        part = weight.rows(start, stop) if isinstance(weight, Quantised) else weight[start:stop]
        return Linear(part, None if bias is None else bias[start:stop], self.key)


class TorchProducts:
    piece_weights = 1 << 20
    """A quantised matrix is expanded about this many weights at a time."""

    def arrange(self, linear: Linear) -> Linear:
        """A filled weight, in the layout that the other methods take."""
        return linear

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if isinstance(weight, Tensor):
            return F.linear(x, weight, bias)
        out, x = x.new_empty(len(x), linear.outputs), weight.gather(x)
        for rows, piece in self._pieces(weight, x):
            out[:, rows].addmm_(x, piece.T, beta=0)
        return out if bias is None else out.add_(bias)

    def accumulate(self, x: Tensor, linear: Linear, total: Tensor) -> None:
        weight, bias = linear.weight, linear.bias
        if isinstance(weight, Tensor):
            total.addmm_(x, weight.T)
        else:
            x = weight.gather(x)
            for rows, piece in self._pieces(weight, x):
                total[:, rows].addmm_(x, piece.T)
        if bias is not None:
            total += bias

    def expand(self, weight: Quantised, like: Tensor) -> Tensor:
        """The weights as floats of the type of `like`."""
        return weight.dequantise().to(like.dtype)

    def _pieces(self, weight: Quantised, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        outputs, columns = weight.shape
        step = -(-self.piece_weights // (columns * 256)) * 256
        for start in range(0, outputs, step):
            yield slice(start, start + step), self.expand(weight.rows(start, start + step), like)
