"""The comparison of products with their twins, for quantised weights."""

import torch

from redshard_kernels.check import Comparison
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised, Scheme
from redshard_kernels.twins import TorchOps


def random_matrix(
    scheme: Scheme, rows: int, columns: int, device: torch.device, reordered: bool = False
) -> Quantised:
    """Its weights reach about 0.1. If `reordered`, it also has columns that repeat an input."""
    generator = torch.Generator(device).manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(
            low, high, shape, generator=generator, device=device, dtype=torch.uint8
        )

    order = torch.randperm(columns + 32, generator=generator, device=device).int() % columns
    columns += 32 * reordered
    matrix = Quantised.empty(scheme, rows, columns, device, order if reordered else None)
    levels, groups = 2**scheme.bits, matrix.scales.shape
    codes = integers(0, levels, rows, columns)
    if scheme.code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    largest = {"fp4": 6, "fp8": 448}.get(scheme.code, levels // 2)
    scales = integers(50, 200, *groups) * (0.001 / largest)
    zeros = integers(0, levels, *groups)
    matrix.write(
        codes,
        integers(119, 123, *groups) if scheme.scales == torch.uint8 else scales,
        zeros if scheme.zeros == torch.uint8 else zeros * scales,
    )
    return matrix


class QuantisedComparison(Comparison):
    def __init__(
        self,
        ops: TorchOps,
        dtype: torch.dtype,
        device: torch.device,
        scheme: Scheme,
        reordered: bool = False,
    ) -> None:
        super().__init__(ops, dtype, device)
        self.scheme, self.reordered = scheme, reordered

    def _linear(self, outputs: int, bias: bool) -> Linear:
        dense = super()._linear(outputs, bias)
        weight = random_matrix(
            self.scheme, outputs, dense.shape.inputs, self.device, self.reordered
        )
        return dense._replace(weight=weight)
