"""The quantised layout, and products with it."""

import pytest
import torch

from redshard_kernels.cpu import cpu_ops
from redshard_kernels.linear import Linear
from redshard_kernels.quantised import Quantised, Scheme

CPU = torch.device("cpu")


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
    linear = ops.products.pack(Linear(matrix, bias))
    ops.project_add(x, linear, total)
    torch.testing.assert_close(ops.project(x, None, linear), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(total, expected + 1, atol=0.01, rtol=0)
