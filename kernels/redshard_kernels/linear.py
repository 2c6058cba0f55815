"""A weight matrix, and its products in plain torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor
    """(outputs, inputs)"""
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def nbytes(self) -> int:
        """What a product reads."""
        return self.weight.numel() * self.weight.itemsize


class TorchProducts:
    def pack(self, linear: Linear) -> Linear:
        """A filled weight, in the layout that the other methods take."""
        return linear

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        return F.linear(x, linear.weight, linear.bias)

    def accumulate(self, x: Tensor, linear: Linear, total: Tensor) -> None:
        total.addmm_(x, linear.weight.T)
        if linear.bias is not None:
            total += linear.bias
