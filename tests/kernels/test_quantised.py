"""The quantised layout, and products with it."""

import itertools

import pytest
import torch

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.check_quantised import QuantisedComparison
from redshard_kernels.cpu import cpu_ops
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised, Scheme
from redshard_kernels.tables import TABLES, tuning_for
from redshard_kernels.tuning import Product, Shape
from tests.kernels.common import DEVICE, DTYPES, ON_GPU, triton_ops

CPU = torch.device("cpu")
SCHEMES = [
    Scheme("int4", 128, torch.float16),
    Scheme("int4", 64, torch.bfloat16, torch.uint8),
    Scheme("int4", 16, torch.float32, torch.float32),
    Scheme("int8", 0, torch.float16, torch.uint8),
    Scheme("int8", 16, torch.float32),
    Scheme("int8", 32, torch.float32, torch.float32),
    Scheme("fp8", 128, torch.float32),
    Scheme("fp4", 32, torch.uint8),
]
WAYS = {
    "lone": (Product(1, 0, rows=64, depth=256, warps=4, stages=1), 1),
    "lone-sliced": (Product(1, 0, rows=64, depth=256, warps=4, stages=2, slices=4), 1),
    "sliced": (Product(16, 0, rows=64, depth=256, warps=4, stages=2, slices=4), 5),
    "tiled": (Product(16, 0, rows=64, depth=128, warps=4, stages=2, splits=2, repeats=2), 19),
    "expanded": (None, 3),
}


@pytest.mark.parametrize(
    ("scheme", "codes", "scale", "zero", "weights"),
    [
        (Scheme("int4", 32, torch.float16), [0, 8, 15], 0.5, None, [-4, 0, 3.5]),
        (Scheme("int4", 0, torch.bfloat16, torch.uint8), [0, 3, 15], 2, 3, [-6, 0, 24]),
        (Scheme("int4", 16, torch.float32, torch.float32), [0, 1, 15], 2, 0.5, [-0.5, 1.5, 29.5]),
        (Scheme("int8", 32, torch.float16), [0, 128, 255], -1, None, [128, 0, -127]),
        (Scheme("fp8", 128, torch.float32), [1, 0x38, 0xFE], 2, None, [2**-8, 2, -896]),
        (Scheme("fp4", 32, torch.uint8), [1, 5, 15], 126, None, [0.25, 1.5, -3]),
    ],
)
def test_what_codes_stand_for(scheme, codes, scale, zero, weights):
    matrix = Quantised.empty(scheme, 1, 3, CPU)
    matrix.write(torch.tensor([codes]), torch.tensor(scale), zero and torch.tensor(zero))
    assert matrix.dequantise().tolist() == [weights]


@pytest.mark.parametrize("code", ["int4", "int8"])
def test_a_matrix_written_in_pieces_multiplies_its_inputs_in_order(code):
    torch.manual_seed(0)
    scheme, order = Scheme(code, 32, torch.float32, torch.uint8), torch.randperm(200).int()
    codes, zeros = (torch.randint(2**scheme.bits, (600, width)) for width in (200, 7))
    scales, bias, x = torch.randn(600, 7), torch.randn(600), torch.randn(3, 200)
    matrix = Quantised.empty(scheme, 600, 200, CPU, order)
    for start, stop in [(0, 77), (77, 600)]:
        matrix.rows(start, stop).write(codes[start:stop], scales[start:stop], zeros[start:stop])
    assert torch.equal(matrix.codes(), codes)

    group = torch.arange(200) // 32
    expected = x[:, order] @ ((codes - zeros[:, group]) * scales[:, group]).T + bias
    ops, total = cpu_ops(torch.float32), torch.ones(3, 600)
    ops.products.piece_weights = 1
    linear = ops.products.arrange(Linear(matrix, bias))
    ops.project_add(x, linear, total)
    torch.testing.assert_close(ops.project(x, None, linear), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(total, expected + 1, atol=0.01, rtol=0)


def compare(scheme, dtype, way, reordered=False):
    product, count = WAYS[way]
    return QuantisedComparison(triton_ops(product), dtype, DEVICE, scheme, reordered), count


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_products(scheme, way):
    dtype = DTYPES[(SCHEMES.index(scheme) + list(WAYS).index(way)) % len(DTYPES)]
    comparison, count = compare(scheme, dtype, way)
    assert comparison.product_error(count) < TOLERANCE[dtype]


@pytest.mark.parametrize("way", WAYS)
def test_reordered_inputs_and_rope(way):
    comparison, count = compare(SCHEMES[1], DTYPES[-1], way, reordered=True)
    assert comparison.product_error(count) < TOLERANCE[DTYPES[-1]]
    assert comparison.qkv_error(count, head_norms=False) < TOLERANCE[DTYPES[-1]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("code", ["int4", "int8", "fp4", "fp8"])
def test_every_code_is_decoded_exactly(code, dtype):
    """Subnormal ones too, which a tolerance on a sum would not miss."""
    matrix = Quantised.empty(Scheme(code, 0, torch.float32), 256, 64, DEVICE)
    codes = (torch.arange(256)[:, None] + torch.arange(64)) % 2**matrix.scheme.bits
    matrix.write(codes.masked_fill(codes & 127 == 127, 0), torch.tensor(0.5))
    x, expected = torch.eye(64, dtype=dtype, device=DEVICE), matrix.dequantise()
    assert torch.equal(triton_ops().products.expand(matrix, x).float(), expected)
    for way, columns in [("lone", slice(21, 22)), ("sliced", slice(24, 40))]:
        ops = triton_ops(WAYS[way][0]._replace(rows=64 if ON_GPU else 256))
        assert torch.equal(ops.project(x[columns], None, Linear(matrix)).T, expected[:, columns])


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.itemsize == 2], ids=str)
def test_small_codes_in_bytes_lose_no_more_than_their_weights_rounding(dtype):
    """As where Q4_K, in the even rows here, shares a matrix with Q6_K."""
    torch.manual_seed(0)
    codes, scales = torch.randint(16, (64, 256)), (1 + torch.rand(64, 16)) / 512
    zeros = scales * (6 + 3 * torch.rand(64, 16))
    codes[1::2], zeros[1::2] = 96 + 4 * codes[1::2], 128 * scales[1::2]
    matrix = Quantised.empty(Scheme("int8", 16, torch.float32, torch.float32), 64, 256, DEVICE)
    matrix.write(codes, scales, zeros)
    exact = matrix.dequantise()
    ours = triton_ops().products.expand(matrix, rounded := exact.to(dtype))
    assert ((ours - exact).norm(dim=1) < 3 * (rounded - exact).norm(dim=1)).all()


@pytest.mark.parametrize("count", [1, 19])
def test_inputs_are_reordered_across_segments(count):
    torch.manual_seed(0)
    x, order = torch.randn(count, 4500, device=DEVICE), torch.randperm(4600, device=DEVICE) % 4500
    assert torch.equal(triton_ops().products.reorder(x, None, order.int()), x[:, order])


@pytest.mark.parametrize("architecture", [*TABLES, "gfx1100"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_no_table_expands_weights_for_a_few_tokens(architecture, scheme):
    sizes = itertools.product((48, 6144, 28672), (328, 4096, 14336), (1, 2, 64))
    for outputs, inputs, tokens in sizes:
        how = tuning_for(architecture).product(tokens, Shape(scheme.name, outputs, inputs))
        assert (how.tokens == 1) == (tokens == 1)
