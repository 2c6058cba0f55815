"""The Triton operations of a layer against their twins, which run in float32."""

import pytest
import torch

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.check import Comparison
from redshard_kernels.twins import TorchOps
from tests.kernels.common import DEVICE, DTYPES, TUNING, triton_ops

PRODUCTS = [(None, 19), *((product, max(1, product.tokens - 3)) for product in TUNING.products)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def compare(dtype, product=None):
    return Comparison(triton_ops(product), dtype, DEVICE)


@each_dtype
def test_norm(dtype):
    assert compare(dtype).norm_error() < TOLERANCE[dtype]


@each_dtype
def test_gated_activation(dtype):
    assert compare(dtype).activation_error() < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize(("product", "count"), PRODUCTS)
def test_products(dtype, product, count):
    assert compare(dtype, product).product_error(count) < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize("head_norms", [False, True])
@pytest.mark.parametrize(("product", "count"), PRODUCTS)
def test_qkv_with_rope_and_cache_write(dtype, product, count, head_norms):
    assert compare(dtype, product).qkv_error(count, head_norms) < TOLERANCE[dtype]


def test_drafts_from_history():
    assert Comparison(triton_ops(), torch.float32, DEVICE).drafts_error() == 0


def test_gather_inputs():
    assert compare(torch.float32).inputs_error() == 0


@pytest.mark.parametrize(
    ("operation", "damage", "error"),
    [
        ("rms_norm", lambda out, *_: out[-1].fill_(torch.nan), Comparison.norm_error),
        ("gated_activation", lambda out, *_: out.mul_(1.01), Comparison.activation_error),
        ("project_add", lambda *args: args[-1][0].zero_(), lambda c: c.product_error(2)),
        ("rope_and_cache", lambda *args: args[-1].keys.neg_(), lambda c: c.qkv_error(2, True)),
        ("gather_inputs", lambda *args: args[-1].slots[-1].add_(1), Comparison.inputs_error),
        ("sample", lambda *args: args[-1][-1].add_(1), Comparison.sampling_error),
        ("score", lambda *args: args[-1][0, 2].add_(1), Comparison.scoring_error),
    ],
)
def test_the_comparison_catches_a_wrong_result(operation, damage, error):
    ops = TorchOps()
    assert error(Comparison(ops, torch.float32, DEVICE)) == 0

    def wrong(*args):
        damage(out := getattr(TorchOps(), operation)(*args), *args)
        return out

    setattr(ops, operation, wrong)
    assert error(Comparison(ops, torch.float32, DEVICE)) > TOLERANCE[torch.float32]
