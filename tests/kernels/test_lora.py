from typing import get_args

import numpy as np
import pytest
import torch

from redshard_kernels.attention.check import TOLERANCE
from redshard_kernels.lora import BOOST, CUTS, HEADER, Bank, Tiles, TorchLora, tile_table
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import Gate
from tests.kernels.common import DEVICE, DTYPES, ON_GPU, triton_ops

RANKS = [16, 40, 3]
COUNTS = [1, 45, *(cut.tokens + 1 for cut in CUTS[: 2 if ON_GPU else 1])]


def operands(count, sizes, dtype, inputs=1100):
    """Slot 2 is never used, and holds NaN, as do the blocks beyond an adapter's rank."""
    torch.manual_seed(0)
    a, b = torch.randn(3, len(sizes), 48, inputs) / 25, torch.randn(3, 48, sum(sizes)) * BOOST / 5
    a[1, :, 40:] = b[1, 40:] = 0
    a[0, :, 16:] = b[0, 16:] = a[2] = b[2] = torch.nan
    slots = np.array([1, 0, -1, 1], np.int32)[np.arange(count) ** 2 // 3 % 4]
    tensors = (torch.randn(count, inputs), a, b, torch.randn(count, sum(sizes)))
    x, a, b, total = (tensor.to(DEVICE, dtype) for tensor in tensors)
    return x, Bank(a, b, sizes), slots, total


def by_definition(x, bank, slots, total):
    expected = total.double().clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            low = bank.a[slot, :, : RANKS[slot]].double() @ x[token].double()
            bs = bank.b[slot, : RANKS[slot]].double().split(bank.sizes, dim=1)
            expected[token] += torch.cat([h @ b for h, b in zip(low, bs, strict=True)]) / BOOST
    return expected


def implementations():
    from redshard_kernels.gpu.lora import TritonLora

    return TorchLora(TorchOps()), TritonLora(triton_ops())


def tiles_of(slots):
    return Tiles(torch.from_numpy(tile_table(slots, RANKS)).to(DEVICE))


def assert_close(actual, expected):
    assert (actual - expected).abs().max() < TOLERANCE[actual.dtype] * expected.abs().max()


@pytest.mark.parametrize("count", [1, 2, 5, 17, 96, 97, 1500])
def test_a_table_lists_each_token_once_under_its_slot(count):
    generator, shapes = np.random.default_rng(0), set()
    for bias in (0.05, 0.3, 1, 20):
        slots = generator.choice(4, count, p=generator.dirichlet([bias] * 4)).astype(np.int32) - 1
        table = tile_table(slots, RANKS)
        shapes.add(table.shape)
        listed = sorted((t, *row[:HEADER]) for row in table for t in row[HEADER:] if t >= 0)
        assert listed == [(t, s, RANKS[s]) if s >= 0 else (t, 0, 0) for t, s in enumerate(slots)]
        assert ((table[:, 1] >= 0) == (table[:, HEADER] >= 0)).all()
    assert len(shapes) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("sizes", [(51,), (272, 24, 256)])
def test_adapters_add_to_their_own_tokens(sizes, count, dtype):
    for lora in implementations():
        x, bank, slots, total = operands(count, sizes, dtype)
        expected = by_definition(x, bank, slots, total)
        lora.add(x, bank, tiles_of(slots), total)
        assert_close(total, expected)


@pytest.mark.parametrize("gate", get_args(Gate))
@pytest.mark.parametrize("count", COUNTS if ON_GPU else [45])
@pytest.mark.parametrize("sizes", [(150, 150), (74,), (30, 44)])
def test_the_gate_follows_the_sum(sizes, count, gate):
    for lora in implementations():
        x, bank, slots, total = operands(count, sizes, DTYPES[-1], inputs=40)
        expected = TorchOps().gated_activation(by_definition(x, bank, slots, total), gate)
        assert_close(lora.gated(x, bank, tiles_of(slots), total, gate), expected)
