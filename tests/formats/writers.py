"""Writes quantised checkpoints. Each writer leaves the model with the weights that they mean."""

import copy
import json
import zlib
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.models.common import random_model


def small_model(family="llama", **changes):
    return random_model(family, **{"hidden_size": 128, "intermediate_size": 256} | changes)


def write(folder, model, config, convert, dense=("lm_head",)):
    """`convert` gives a module's tensors and what they stand for, from its name and weight."""
    state = model.state_dict()
    tensors = {name: value.clone() for name, value in state.items() if ".experts." not in name}
    for name, weight in matrices(model):
        if not name.endswith(tuple(dense)):
            tensors.pop(f"{name}.weight", None)
            own, exact = convert(name, weight.clone())
            tensors |= {f"{name}.{key}": value.contiguous() for key, value in own.items()}
            weight.copy_(exact)
    save(folder, model, config, tensors)


def matrices(model):
    """Quantised checkpoints have a module for each expert, though Transformers holds them fused."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield name, module.weight.data
        elif name.endswith(".experts"):
            for at, down in enumerate(module.down_proj.data):
                three = (*module.gate_up_proj.data[at].chunk(2), down)
                for part, weight in zip(("gate", "up", "down"), three, strict=True):
                    yield f"{name}.{at}.{part}_proj", weight


def save(folder, model, config, tensors):
    save_file(tensors, folder / "model.safetensors")
    whole = json.loads(model.config.to_json_string()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(whole))


def groups_of(name, inputs, size, scattered):
    """Modules that have the same input share an order, as calibration gives them."""
    groups = torch.arange(inputs, dtype=torch.int32) // (size if size > 0 else inputs)
    same = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_", "gate_")
    seed = torch.Generator().manual_seed(zlib.crc32(same.encode()))
    return groups[torch.randperm(inputs, generator=seed)] if scattered else groups


def integers(weight, bits, groups, sym):
    """Codes, scales and zero points, and the weights that they give. Any zero point may occur."""
    shape = (len(weight), int(groups.max()) + 1)
    scales = ((1 + torch.rand(shape)) / 2 ** (bits + 1)).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(2**bits, shape)
    each = scales.float()[:, groups]
    codes = (weight / each + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros, (codes - zeros[:, groups]) * each


def words(fields, bits, order=None):
    fields = fields.unflatten(1, (-1, 32 // bits))
    fields = fields[..., order] if order else fields
    return (fields << torch.arange(0, 32, bits)).sum(2).int()


def gptq(folder, model, bits=4, group_size=32, dense=("lm_head",), **options):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True} | options

    def convert(name, weight):
        own = config | (config.get("dynamic", {}).get(r"+:.*\.v_proj", {}) if "v_" in name else {})
        groups = groups_of(name, weight.shape[1], own["group_size"], own.get("desc_act"))
        codes, scales, zeros, exact = integers(weight, own["bits"], groups, own["sym"])
        zeros = zeros - int(own.get("checkpoint_format") != "gptq_v2")
        qweight, qzeros = words(codes, own["bits"]).T, words(zeros.T, own["bits"])
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, exact

    write(folder, model, config, convert, dense)


def awq(folder, model, group_size=64):
    def convert(name, weight):
        groups = groups_of(name, weight.shape[1], group_size, False)
        codes, scales, zeros, exact = integers(weight, 4, groups, False)
        qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    write(folder, model, config, convert)


def quark(folder, model, dtype, qscheme, pack_method="reorder", as_awq=False):
    """In check_quark.py, Quark itself writes these."""

    def convert(name, weight):
        if dtype == "fp4":
            codes = torch.randint(16, weight.shape, dtype=torch.uint8)
            scales = torch.randint(121, 125, (len(codes), codes.shape[1] // 32), dtype=torch.uint8)
            levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            exact = torch.cat([levels, -levels])[codes.long()]
            exact *= torch.exp2(scales - 127.0).repeat_interleave(32, 1)
            return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}, exact
        if dtype.endswith("int4"):
            groups, signed = groups_of(name, weight.shape[1], 32, False), dtype == "int4"
            codes, scales, zeros, exact = integers(weight, 4, groups, signed)
            order = [0, 2, 4, 6, 1, 3, 5, 7] if pack_method == "reorder" else None
            codes, zeros = (words((each.T - 8 * signed) % 16, 4, order) for each in (codes, zeros))
            if as_awq:
                return {"qweight": codes, "scales": scales.T, "qzeros": zeros}, exact
            return {"weight": codes, "weight_scale": scales.T, "weight_zero_point": zeros}, exact
        if dtype == "int8":
            groups = groups_of(name, weight.shape[1], -1, False)
            codes, scales, zeros, exact = integers(weight, 8, groups, False)
            codes, zeros = ((each - 128).to(torch.int8) for each in (codes, zeros[:, 0]))
            scales = scales[:, 0]
            return {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}, exact
        codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    config = quark_config(dtype, qscheme, export={"pack_method": pack_method})
    if as_awq:
        config = {
            "quant_method": "awq", "group_size": 32, "zero_point": dtype == "uint4",
            "pack_method": pack_method,
        }  # fmt: skip
    write(folder, model, config, convert)


def quark_config(dtype="int4", qscheme="per_group", weight=(), **changes):
    weight = {
        "dtype": dtype, "qscheme": qscheme, "ch_axis": 0 if qscheme == "per_channel" else -1,
        "group_size": 32, "symmetric": dtype == "int4",
        "scale_format": "e8m0" if dtype == "fp4" else None, **dict(weight),
    }  # fmt: skip
    usual = {"quant_method": "quark", "exclude": ["lm_head"]}
    return usual | {"global_quant_config": {"weight": weight}} | changes


def fp8(folder, model, block=None, scale_fmt="float"):
    """By Transformers' own code, in both directions."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(name, weight):
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
        exact = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, exact

    write(folder, model, json.loads(config.to_json_string(use_diff=False)), convert)


def plain_fp8(folder, model, rows=False):
    """As AutoFP8 spells it, with scales for activations and the cache that we have no use for."""

    def convert(name, weight):
        scale = (weight.abs().amax(1, keepdim=True) if rows else weight.abs().max()) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        spare = {"input_scale": torch.ones(()), "kv_scale": torch.ones(())}
        return {"weight": codes, "weight_scale": scale} | spare, codes.float() * scale

    write(folder, model, {"quant_method": "fp8", "activation_scheme": "static"}, convert)


def compressed(folder, model, weights, ignore=("lm_head",), more=None, **scheme):
    """By compressed-tensors itself: it chooses scales, packs, and writes the config."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {"usual": {"targets": ["Linear"], "weights": weights} | scheme} | (more or {})
    packed = copy.deepcopy(model)
    apply_quantization_config(packed, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for name, module in packed.named_modules():
        if hasattr(module, "weight_scale"):
            args, weight = module.quantization_scheme.weights, module.weight.data
            down, across = (*module.weight_scale.shape, 1)[:2]
            blocks = weight.view(down, len(weight) // down, across, -1)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            module.weight_scale.data = scale = scale.view_as(module.weight_scale)
            zero = zero.view_as(scale)
            if not args.symmetric:
                module.weight_zero_point.data = zero
            model.get_submodule(name).weight.data = fake_quantize(weight, scale, zero, args)
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    save_file(
        {k: v.contiguous() for k, v in packed.state_dict().items()}, folder / "model.safetensors"
    )
    model.config.save_pretrained(folder)
    compressor.update_config(str(folder))


def compressed_act_order(folder, model):
    """compressed-tensors no longer writes this form, so it is put together from its packer."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def convert(name, weight):
        groups = groups_of(name, weight.shape[1], 32, True)
        codes, scales, _, exact = integers(weight, 4, groups, True)
        packed, shape = pack_to_int32((codes - 8).to(torch.int8), 4), torch.tensor(weight.shape)
        own = {"packed": packed, "scale": scales, "g_idx": groups, "shape": shape}
        return {f"weight_{key}": value for key, value in own.items()}, exact

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    config = {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }  # fmt: skip
    write(folder, model, config, convert)


def mxfp4(folder, model):
    """Random blocks, which Transformers' own code expands."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = (weight := tensors.pop(name)).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save(folder, model, {"quant_method": "mxfp4"}, tensors)
