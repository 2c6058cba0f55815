"""The twins, with their products on weights that oneDNN has laid out once.

Torch's own product lays its weight out again in every call, which for a few tokens takes up to
three times as long as the arithmetic.
"""

import torch
from torch import Tensor

from redshard_kernels.linear import Linear, TorchProducts
from redshard_kernels.quantised import Quantised
from redshard_kernels.twins import TorchOps

_USUAL_TOKENS = 16


class OneDnnProducts(TorchProducts):
    """Quantised weights stay as they are."""

    def arrange(self, linear: Linear) -> Linear:
        if isinstance(linear.weight, Quantised):
            return linear
        weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _USUAL_TOKENS)
        return linear._replace(weight=weight)

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        if isinstance(linear.weight, Quantised):
            return super().multiply(x, linear)
        out: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, linear.weight, linear.bias, "none", [], ""
        )
        return out

    def accumulate(self, x: Tensor, linear: Linear, total: Tensor) -> None:
        total += self.multiply(x, linear)


def cpu_ops(dtype: torch.dtype) -> TorchOps:
    if not torch.backends.mkldnn.is_available():
        return TorchOps()
    native = {
        torch.float32: True,
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return TorchOps(OneDnnProducts() if native[dtype] else None)
