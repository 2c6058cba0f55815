"""Chooses and launches the kernel for a product. What is left goes to the vendor's library."""

from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.gpu import skinny
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.linear import Linear, TorchProducts
from redshard_kernels.tuning import Product, Tuning
from redshard_kernels.types import Norm

_NO_ROPE = dict.fromkeys(["rope", "positions", "slots", "keys", "values"]) | dict.fromkeys(
    ["KV_HEADS", "SIZE", "PAGE"], 0
)


class TritonProducts(TorchProducts):
    def __init__(self, tuning: Tuning, launch: Launcher) -> None:
        self.tuning, self.launch = tuning, launch

    def choose(self, tokens: int, linear: Linear) -> Product | None:
        """How `fused` should run this product, or None if it should not."""
        return self.tuning.product(tokens, linear.shape)

    def fused(
        self, how: Product, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, **then: Any
    ) -> None:
        """`then` is THEN and its operands, as `skinny_product` takes them."""
        outputs, inputs = linear.weight.shape
        depth = max(16, min(how.depth * 2 // x.itemsize, next_power_of_2(inputs)))
        self.launch(
            skinny.skinny_product, (cdiv(outputs, how.rows),), x, linear.weight, linear.bias,
            *(norm or (None, 0.0)),
            out, len(x), N=outputs, K=inputs, BLOCK_M=how.tokens, BLOCK_N=how.rows, BLOCK_K=depth,
            **_NO_ROPE | then, num_warps=how.warps, num_stages=how.stages,
        )  # fmt: skip
