import pytest
import torch

from redshard_kernels.quantised import Quantised
from redshard_server.models.formats.rounding import quantise, rounded_scheme
from tests.formats.common import declare, expected, loaded, matrix
from tests.formats.writers import gptq, small_model
from tests.models.test_loading import refusal, serves

ERRORS = {"int8": 0.008, "fp8": 0.03, "int4": 0.095}
"""Relative, for normally distributed weights."""


def rounded(values, name):
    held = Quantised.empty(rounded_scheme(name), *values.shape, values.device)
    held.write(*quantise(values, held.scheme))
    return held.dequantise()


@pytest.mark.parametrize("name", ERRORS)
def test_quantize_rounds_all_but_the_head_and_serves_what_it_rounded(tmp_path, name):
    model = small_model(intermediate_size=160)
    model.save_pretrained(tmp_path)
    for parts, inputs, linear in loaded(tmp_path, quantize=name):
        before, after = expected(model, parts, inputs), matrix(linear, inputs.size)
        if parts[0][0] == "lm_head":
            assert torch.equal(before, after)
        else:
            assert ERRORS[name] / 2 < (after - before).norm() / before.norm() < ERRORS[name]
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data, name)
    assert serves(tmp_path, model, quantize=name)


def test_int4_is_closer_than_rounding_between_the_extremes():
    torch.manual_seed(0)
    values = torch.randn(512, rounded_scheme("int4").group)
    low, high = values.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    zeros = (-low / step).round()
    naive = (((values / step).round() + zeros).clamp(0, 15) - zeros) * step
    assert (rounded(values, "int4") - values).norm() < 0.97 * (naive - values).norm()


@pytest.mark.parametrize("name", ERRORS)
def test_rows_that_are_empty_tiny_or_all_alike(name):
    values = torch.tensor([0, 1e-12, 0.5, -300.0])[:, None].expand(4, 80)
    torch.testing.assert_close(rounded(values, name), values, rtol=2e-3, atol=1e-7)


def test_quantize_on_a_quantised_checkpoint(tmp_path):
    model = small_model(num_hidden_layers=1)
    gptq(tmp_path, model, dense=("lm_head", "o_proj"))
    assert serves(tmp_path, model, quantize="int4")
    assert declare(tmp_path, quantize="int4").weight_bytes == declare(tmp_path).weight_bytes
    assert "this one is already int4" in refusal(tmp_path, quantize="fp8")
