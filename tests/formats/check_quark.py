"""Reads checkpoints that Quark has quantised and exported. It runs only on request:

pip install --no-deps --target /tmp/quark amd-quark==0.13 colorama joblib ml_dtypes ninja onnx \\
    onnx_ir onnxscript onnxslim pandas python-dateutil pytz six zstandard
PYTHONPATH=/tmp/quark pytest tests/formats/check_quark.py
"""

import copy

import pytest
import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.quantization.config.config import AWQConfig, Int8PerChannelSpec, QLayerConfig
from safetensors.torch import load_file, save_file

from tests.formats.common import assert_read_exactly
from tests.formats.writers import small_model
from tests.models.test_loading import serves


def check(folder, config, family="llama", **export):
    """The weights that Quark freezes into its model are the truth."""
    model, quantizer = small_model(family), ModelQuantizer(config)
    samples = torch.utils.data.DataLoader(torch.randint(300, (2, 16)))
    frozen = quantizer.freeze(quantizer.quantize_model(copy.deepcopy(model), samples))
    model.load_state_dict({name: frozen.state_dict()[name] for name in model.state_dict()})
    if export.get("custom_mode") == "awq":  # which it writes only after that algorithm
        frozen.quant_config.algo_config = [AWQConfig()]
    export_safetensors(frozen, folder, **export)
    if export.get("custom_mode") == "awq":
        mend_names(folder / "model.safetensors")
    assert serves(folder, model)
    return assert_read_exactly(folder, model) | assert_read_exactly(folder, model, ranks=2)


def mend_names(path):
    """Quark warns that Transformers 5.6 and later put a q too many in an AWQ export's names."""
    tensors = {}
    for name, tensor in load_file(path).items():
        name = name.replace("qscales", "scales").replace("qqzeros", "qzeros")
        tensors[name if "_proj" in name else name.replace("qweight", "weight")] = tensor.clone()
    save_file(tensors, path)


def llama(scheme, **options):
    return LLMTemplate.get("llama").get_config(scheme, **options)


@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "int8", "mxfp4", "int4_wo_128"])
def test_schemes(tmp_path, scheme):
    assert check(tmp_path, llama(scheme), "qwen2") == {"lm_head"}


@pytest.mark.parametrize("custom_mode", ["quark", "awq"])
@pytest.mark.parametrize("pack_method", ["reorder", "order"])
@pytest.mark.parametrize("scheme", ["int4_wo_32", "uint4_wo_64"])
def test_four_bits(tmp_path, scheme, pack_method, custom_mode):
    dense = check(tmp_path, llama(scheme), pack_method=pack_method, custom_mode=custom_mode)
    assert dense == {"lm_head"}


def test_scales_for_the_cache_are_ignored(tmp_path):
    config = llama("fp8", kv_cache_scheme="fp8", attention_scheme="fp8")
    assert check(tmp_path, config) == {"lm_head"}


def test_modules_with_schemes_of_their_own(tmp_path):
    config = llama("uint4_wo_32", exclude_layers=["lm_head", "*o_proj"])
    rows = Int8PerChannelSpec(ch_axis=0, is_dynamic=False).to_quantization_spec()
    config.layer_quant_config["*down_proj"] = QLayerConfig(weight=rows)
    assert check(tmp_path, config) == {"lm_head", "o_proj"}
