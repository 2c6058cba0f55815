"""Reads checkpoints that the GPTQ and AWQ libraries have packed. It runs only on request:

pip install --no-deps --target /tmp/tools auto-gptq==0.7.1 autoawq==0.2.7.post3 \
    gptqmodel==7.7.0 device-smi logbar pypcre threadpoolctl tokenicer
PYTHONPATH=/tmp/tools pytest tests/formats/check_tools.py
"""

import importlib.util
import sys

import pytest
import torch

from tests.formats.common import assert_read_exactly
from tests.formats.writers import groups_of, integers, small_model, write
from tests.models.test_loading import serves


@pytest.fixture(scope="module", autouse=True)
def packers_alone():
    """These packages' own imports need other versions of Transformers, or a GPU."""
    for name in (
        "auto_gptq", "auto_gptq.nn_modules", "awq", "awq.modules.linear", "gptqmodel",
        "gptqmodel.models",
    ):  # fmt: skip
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["gptqmodel"].DEBUG_ON = False


def as_module(weight):
    module = torch.nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight
    return module


def check(folder, config, convert):
    model = small_model()
    write(folder, model, config, convert)
    for ranks in (1, 2):
        assert assert_read_exactly(folder, model, ranks) == {"lm_head"}
    assert serves(folder, model)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("group", "act_order"), [(-1, False), (32, False), (64, True)])
def test_auto_gptq(tmp_path, monkeypatch, bits, sym, group, act_order):
    """The whole algorithm runs, and the library's own product says what the weights are."""
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def convert(name, weight):
        (outputs, inputs), module = weight.shape, as_module(weight)
        method = GPTQ(module)
        method.quantizer.configure(bits, perchannel=True, sym=sym)
        torch.manual_seed(0)
        method.add_batch(torch.randn(1, 512, inputs) * (1 + torch.rand(inputs)), None)
        packed = QuantLinear(bits, group, inputs, outputs, bias=False)
        packed.pack(module, *method.fasterquant(group_size=group, actorder=act_order))
        return packed.state_dict(), packed(torch.eye(inputs)).T

    config = {"bits": bits, "group_size": group, "sym": sym, "desc_act": act_order}
    check(tmp_path, config | {"quant_method": "gptq"}, convert)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_gptqmodel(tmp_path, bits, sym, layout):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=32, sym=sym, desc_act=True, format=layout)

    def convert(name, weight):
        groups = groups_of(name, weight.shape[1], 32, True)
        _, scales, zeros, exact = integers(weight, bits, groups, sym)
        packed = TorchLinear(bits, 32, sym, True, *weight.shape[::-1])
        packed.pack_original(as_module(exact), scales.float(), zeros.float(), groups)
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), exact

    check(tmp_path, config.to_dict(), convert)


@pytest.mark.parametrize("group", [32, 128])
def test_autoawq(tmp_path, group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def convert(name, weight):
        _, scales, zeros, exact = integers(
            weight, 4, groups_of(name, weight.shape[1], group, False), False
        )
        packed = WQLinear_GEMM.from_linear(
            as_module(exact), 4, group, scales=scales.T.float(), zeros=zeros.T.float()
        )
        theirs = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
        return packed.state_dict(), theirs.T

    config = {"bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    check(tmp_path, config | {"quant_method": "awq", "modules_to_not_convert": None}, convert)
