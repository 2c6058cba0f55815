import pytest
import torch

from tests.formats.writers import gptq, quark_config, small_model
from tests.models.test_loading import edit_config, edit_weights, refusal

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
UP = "model.layers.0.mlp.up_proj"


def compressed(weights=None, targets=("Linear",), **changes):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 32} | (weights or {})}
    usual = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return usual | {"config_groups": {"group_0": group}} | changes


@pytest.fixture
def folder(tmp_path):
    gptq(tmp_path, small_model(num_hidden_layers=1))
    return tmp_path


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ("gptq", "Expected `object | null`, got `str`"),
        (None, "the checkpoint has no weights for model.layers.0.mlp.down_proj.weight"),
        (GPTQ | {"bits": 3}, "GPTQ with 3 bits"),
        (GPTQ | {"bits": None}, "missing required field `bits`"),
        (GPTQ | {"bits": 8}, "qweight has shape [16, 128], but config.json implies [32, 128]"),
        (GPTQ | {"group_size": 64}, "scales has shape [4, 128], but config.json implies [2, 128]"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "qzeros contradicts"),
        (GPTQ | {"rotation": "hadamard"}, "a rotation of activations"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        (quark_config("int4", "per_channel"), "Quark's int4 per_channel"),
        (quark_config("fp8_e5m2", "per_tensor"), "Quark's fp8_e5m2 per_tensor"),
        (quark_config("int8", "per_tensor", {"symmetric": False}), "with a zero point"),
        (quark_config(global_quant_config={"weight": [{"dtype": "fp4"}] * 2}), "two stages"),
        (quark_config(algo_config=[{"name": "awq"}, {"name": "rotation"}]), "rotation algorithm"),
        (quark_config(export={"weight_format": "fake_quantized"}), "fake_quantized export"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "'(': missing )"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the gemv layout"),
        ({"quant_method": "awq", "bits": 8}, "AWQ with 8 bits"),
        ({"quant_method": "awq"}, "qweight has shape [16, 128], but config.json implies [128, 16]"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed(format="nvfp4-pack-quantized"), "the nvfp4-pack-quantized format"),
        (compressed({"num_bits": 3}), "with int3 weights"),
        (compressed({"strategy": "tensor_group"}), "the tensor_group strategy"),
        (compressed({"strategy": "tensor", "symmetric": False}), "zero points for each tensor"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "a transform_config"),
    ],
)
def test_a_format_that_cannot_be_read_is_named(folder, config, cause):
    edit_config(folder, quantization_config=config)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}.scales": None}, f"no weights for {UP}.scales"),
        ({f"{UP}.g_idx": torch.full([128], 4)}, "g_idx names groups that have no scales"),
        ({f"{UP}.qweight": torch.ones(16, 256)}, "as float32, but config.json implies int32"),
        ({f"{UP}.bias": torch.ones(256)}, f"no place for {UP}.bias"),
        ({f"{UP}.weight": torch.ones(256, 128)}, f"no place for {UP}.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_named(folder, changes, cause):
    edit_weights(folder, changes)
    assert cause in refusal(folder)


def test_bytes_with_no_scale_are_not_taken_for_weights(tmp_path):
    small_model().save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    edit_weights(tmp_path, {f"{UP}.weight": torch.ones(256, 128).to(torch.float8_e4m3fn)})
    assert f"{UP}.weight is stored as float8_e4m3fn" in refusal(tmp_path)
