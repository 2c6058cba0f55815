"""The kernels of a mixture of experts against their twin."""

import pytest
import torch

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.check import Comparison
from redshard_kernels.check_quantised import QuantisedComparison
from redshard_kernels.experts import Mixture
from redshard_kernels.quantised import Scheme
from redshard_kernels.twins import TorchOps
from tests.kernels.common import DEVICE, DTYPES, ON_GPU, triton_ops

COUNTS = [1, 2, 21, 90] + [301] * ON_GPU


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", COUNTS)
def test_dense_experts(dtype, count):
    assert Comparison(triton_ops(), dtype, DEVICE).experts_error(count) < TOLERANCE[dtype]


@pytest.mark.parametrize("count", [1, 4] + [21, 301] * ON_GPU)
@pytest.mark.parametrize(
    ("scheme", "reordered"),
    [(Scheme("fp4", 32, torch.uint8), False), (Scheme("int8", 32, torch.float16), True)],
)
def test_quantised_experts(scheme, reordered, count):
    compare = QuantisedComparison(triton_ops(), DTYPES[-1], DEVICE, scheme, reordered)
    assert compare.experts_error(count) < TOLERANCE[DTYPES[-1]]


class OwnOrders(QuantisedComparison):
    def _linear(self, outputs, bias):
        linear = super()._linear(outputs, bias)
        orders = torch.stack([linear.weight.order.roll(expert) for expert in range(5)])
        return linear._replace(weight=linear.weight._replace(order=orders))


@pytest.mark.parametrize("count", [1, 4])
def test_experts_with_orders_of_their_own(count):
    compare = OwnOrders(triton_ops(), DTYPES[-1], DEVICE, Scheme("int4", 32, torch.float16), True)
    assert compare.experts_error(count) < TOLERANCE[DTYPES[-1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_logits_choose_distinct_experts_and_spare_their_neighbours():
    nan, inf = torch.nan, torch.inf
    rows = [[1, 2, 2, 0, 2], [nan] * 5, [-inf] * 5, [nan, inf, -inf, inf, nan], [0] * 5]
    logits = torch.tensor(rows, device=DEVICE)
    mixture = Mixture(None, None, None, chosen=3, normalised=True, gate="silu")
    for ops in (TorchOps(), triton_ops()):
        experts, shares, _ = ops.experts.route(logits, mixture)
        assert all(len({*row} & {*range(5)}) == 3 for row in experts.tolist())
        assert experts[[0, -1]].tolist() == [[1, 2, 4], [0, 1, 2]]
        assert shares[[0, -1]].flatten().tolist() == pytest.approx([1 / 3] * 6)


def test_visits_are_grouped_across_blocks():
    logits = torch.randn(150, 9, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mixture = Mixture(None, None, None, chosen=8, normalised=False, gate="silu")
    experts, _, (members, sizes) = triton_ops().experts.route(logits, mixture)
    for expert, (visits, size) in enumerate(zip(members, sizes, strict=True)):
        assert visits[:size].tolist() == (experts.flatten() == expert).nonzero()[:, 0].tolist()


def test_padding_visits_no_expert():
    logits = torch.eye(8, device=DEVICE)
    mixture = Mixture(None, None, None, chosen=1, normalised=False, gate="silu")
    used = torch.tensor(5, dtype=torch.int32, device=DEVICE)
    _, _, (_, sizes) = triton_ops().experts.route(logits, mixture, used)
    assert sizes.tolist() == [1] * 5 + [0] * 3


def test_the_comparison_catches_a_wrong_sum():
    ops = TorchOps()
    ops.experts.add = lambda gated, routes, *rest: TorchOps().experts.add(
        gated, routes._replace(shares=routes.shares.flip(1)), *rest
    )
    assert Comparison(ops, torch.float32, DEVICE).experts_error(2) > TOLERANCE[torch.float32]
