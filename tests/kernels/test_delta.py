import pytest
import torch

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.delta.check import delta_error
from redshard_kernels.delta.types import DeltaShape
from redshard_kernels.twins import TorchOps
from tests.kernels.common import DEVICE, DTYPES, needs_gpu, triton_ops


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_delta_net_matches_its_twin(dtype):
    assert delta_error(triton_ops(), dtype, DEVICE) < TOLERANCE[dtype]


@needs_gpu
def test_the_delta_net_at_its_real_size():
    error = delta_error(triton_ops(), torch.bfloat16, DEVICE, DeltaShape(16, 32, 128, 128, 4))
    assert error < TOLERANCE[torch.bfloat16]


def test_the_check_catches_a_state_that_is_not_stored():
    class Forgetful(TorchOps):
        def delta_net(self, projected, controls, weights, step):
            step = step._replace(states=step.states.clone())
            return super().delta_net(projected, controls, weights, step)

    assert delta_error(Forgetful(), torch.float32, DEVICE) > 1
