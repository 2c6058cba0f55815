"""The comparison of products with their twins, for packed weights."""

from typing import cast

import torch

from redshard_kernels.check import Comparison
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.linear import Linear
from redshard_kernels.packed import Packed, pack


class PackedComparison(Comparison):
    """The twin reads the dense weights."""

    ops: TritonOps
    width = 1400

    def _linear(self, outputs: int, bias: bool) -> Linear:
        linear = super()._linear(outputs, bias)
        weight = cast(torch.Tensor, linear.weight)
        weight[1, 5::140] = weight[2, -1] = 2.0**-30  # exceptions
        weight.copy_(weight.bfloat16())
        self.ops.products.copies[weight] = cast(Packed, pack(weight.bfloat16()))
        return linear
