"""Packed weights lose nothing, in memory or inside a product."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.check_packed import PackedComparison
from redshard_kernels.linear import Linear
from redshard_kernels.packed import pack, packed_bytes
from redshard_kernels.tuning import Product
from tests.kernels.common import DEVICE, ON_GPU, triton_ops

DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter's bfloat16 dot is wrong
WAYS = {
    "lone": (Product(1, 0, rows=8, depth=1024, warps=1, stages=1, packed=True), 1),
    "sliced": (Product(16, 0, rows=32, depth=1024, warps=4, stages=2, slices=4, packed=True), 5),
    "tiled": (Product(16, 0, 64, 256, warps=4, stages=2, splits=2, repeats=2, packed=True), 19),
}
EVERY_VALUE = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def same_bits(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


@pytest.mark.parametrize("beside", [0.0, 2.0**-120, 1.0, 65280.0, torch.inf])
def test_every_value_returns_beside_any_other(beside):
    """So as a code or as an exception, and in each quarter of a run."""
    weight = torch.zeros(8192, 512, dtype=torch.bfloat16, device=DEVICE)
    weight[:, 0] = beside
    for quarter in range(4):
        weight[:, 256 + 64 * quarter :][:, :8] = EVERY_VALUE.view(-1, 8).roll(quarter, 0)
        assert same_bits(pack(weight).unpack(), weight)
        weight[:, 1:] = 0


def test_real_weights_return_and_take_about_twelve_bits():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    matrices = [weight for weight in load_file(path).values() if weight.ndim == 2]
    assert len(matrices) == 211
    for weight in matrices:
        wide = weight.reshape(-1, 1536)  # its own rows of 576 are too short to gain
        copy = pack(wide)
        assert same_bits(copy.unpack(), wide)
        assert copy.nbytes <= packed_bytes(*wide.shape) < 0.78 * wide.nbytes


def test_zeros_are_no_exceptions():
    weight = torch.randn(16, 1024).sign().bfloat16() * (torch.rand(16, 1024) < 0.5)
    assert not pack(weight).exceptions.any()


def test_what_would_save_nothing_is_not_packed():
    assert pack(torch.ones(4, 300, dtype=torch.bfloat16)) is None
    assert pack(torch.ones(1, 2**16 + 256, dtype=torch.bfloat16)) is None
    weight = torch.ones(64, 1024, dtype=torch.bfloat16)
    weight[7, ::8] = 1e-9
    assert pack(weight) is None


@pytest.mark.parametrize("way", WAYS)
def test_products(way):
    product, count = WAYS[way]
    comparison = PackedComparison(triton_ops(product), DTYPE, DEVICE)
    assert comparison.product_error(count) < TOLERANCE[DTYPE]
    assert comparison.qkv_error(count, head_norms=False) < TOLERANCE[DTYPE]


@pytest.mark.parametrize("way", WAYS)
def test_a_product_sees_each_weight_exactly(way):
    """A tolerance on a sum would miss the small ones, and so most exceptions."""
    torch.manual_seed(0)
    product, count = WAYS[way]
    rows, columns = 64, torch.randperm(700)[:19].tolist()
    weight = torch.randn(rows, 700) * torch.logspace(-20, 3, rows)[:, None]
    weight[:, columns] *= 2.0 ** torch.randint(-30, 4, (rows, len(columns)))
    weight[:4, columns[0]] = torch.tensor([0.0, 1e30, -3e38, 1e-37])
    weight[4:7, columns[0]] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    weight = weight.to(DEVICE, torch.bfloat16)
    ops, dense = triton_ops(product), weight.to(DTYPE)
    ops.products.copies[dense] = copy = pack(weight)
    assert copy.exceptions.shape[1] > 8
    x = torch.eye(700, dtype=DTYPE, device=DEVICE)[columns[:count]]
    expected = (x.double()[:, None] * dense.double()).sum(2).to(DTYPE)
    actual = ops.project(x, None, Linear(dense))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
