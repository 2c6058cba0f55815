"""Compares the Gated DeltaNet's kernels with their twin on the device."""

import torch
from torch import Tensor

from redshard_kernels.delta import twin
from redshard_kernels.delta.types import DeltaShape, DeltaWeights, Recurrence
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import Norm

_SHAPE = DeltaShape(key_heads=1, value_heads=2, key_size=24, value_size=40, taps=4)


def delta_error(
    ops: TorchOps, dtype: torch.dtype, device: torch.device, shape: DeltaShape = _SHAPE
) -> float:
    """The worst relative error of a token or a state. A state that is to start blank holds NaN."""
    generator = torch.Generator(device).manual_seed(0)

    def rand(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device).to(dtype)

    entries = [[0, 0, 1, 0], [1, 1, 1, 0], [2, 2, 2, 0], [3, 4, 70, 0], [0, 0, 0, 0], [0, 74, 0, 0]]
    table = torch.tensor(entries, dtype=torch.int32, device=device)
    positions = table.new_tensor([9, 0, 5, 6, *range(70)])
    states = rand(5, shape.floats).float()
    states[[3, 1]] = torch.nan
    step = Recurrence(table, positions, table.new_tensor([[4], [3], [2], [1]]), states)
    log_rates, step_biases = rand(2, shape.value_heads).float() - 1
    norm = Norm(rand(shape.value_size), 1e-6)
    weights = DeltaWeights(shape, rand(shape.channels, 1, shape.taps), log_rates, step_biases, norm)
    projected, controls = rand(74, shape.channels + shape.values), rand(74, 2 * shape.value_heads)

    expected_step = step._replace(states=states.clone())
    expected = twin.delta_net(projected.float(), controls, weights, expected_step)
    actual = ops.delta_net(projected, controls, weights, step)
    pairs = (actual, expected), (states, expected_step.states)
    errors = torch.cat([(ours - truth).norm(dim=1) / truth.norm(dim=1) for ours, truth in pairs])
    return float(errors.nan_to_num(torch.inf).max())
