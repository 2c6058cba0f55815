import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from redshard_kernels.quantised import Quantised
from redshard_server.models.formats import stack
from redshard_server.models.place import Place, Span
from tests.formats import writers
from tests.formats.common import assert_read_exactly, declare, loaded, matrix, weights_of
from tests.formats.writers import awq, compressed, fp8, gptq, plain_fp8, quark, small_model
from tests.models.test_loading import edit_config, edit_weights, refusal, serves

W4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
W8 = {"num_bits": 8, "strategy": "channel"}
F8 = {"num_bits": 8, "type": "float"}
A8 = {"num_bits": 8, "strategy": "token", "dynamic": True}
WRITERS = {
    "gptq": gptq,
    "gptq-zeros": partial(gptq, sym=False, group_size=128),
    "gptq-zeros-v2": partial(gptq, sym=False, checkpoint_format="gptq_v2"),
    "gptq-8-rows": partial(gptq, bits=8, sym=False, group_size=-1, desc_act=True),
    "gptq-act-order": partial(gptq, desc_act=True, group_size=64),
    "gptq-8-act-order": partial(gptq, bits=8, desc_act=True, sym=False),
    "gptq-mixed": partial(gptq, dynamic={r"+:.*\.v_proj": {"bits": 8, "group_size": 64}}),
    "awq": awq,
    "awq-by-quark": partial(
        quark, dtype="int4", qscheme="per_group", pack_method="order", as_awq=True
    ),
    "quark-int4": partial(quark, dtype="int4", qscheme="per_group"),
    "quark-uint4": partial(quark, dtype="uint4", qscheme="per_group", pack_method="order"),
    "quark-int8-rows": partial(quark, dtype="int8", qscheme="per_channel"),
    "quark-fp8": partial(quark, dtype="fp8_e4m3", qscheme="per_tensor"),
    "quark-mxfp4": partial(quark, dtype="fp4", qscheme="per_group"),
    "fp8-tensor": plain_fp8,
    "fp8-rows": partial(plain_fp8, rows=True),
    "fp8-blocks": partial(fp8, block=(64, 128)),
    "fp8-blocks-e8m0": partial(fp8, block=(32, 32), scale_fmt="ue8m0"),
    "ct-w4a16": partial(compressed, weights=W4),
    "ct-w4a16-zeros": partial(compressed, weights=W4 | {"symmetric": False}),
    "ct-w4a16-act-order": writers.compressed_act_order,
    "ct-w8a16": partial(compressed, weights=W8),
    "ct-w8a16-zeros": partial(compressed, weights=W8 | {"symmetric": False}),
    "ct-w8a8": partial(compressed, weights=W8, input_activations=A8),
    "ct-w8a8-zeros": partial(compressed, weights=W8 | {"symmetric": False}, input_activations=A8),
    "ct-mixed": partial(
        compressed, weights=W4, more={"wide": {"targets": ["re:.*[kd]\\w*_proj"], "weights": W8}}
    ),
    "ct-fp8-tensor": partial(
        compressed,
        weights=F8 | {"strategy": "tensor"},
        input_activations=F8 | {"strategy": "tensor"},
    ),
    "ct-fp8-rows": partial(compressed, weights=F8 | W8, input_activations=F8 | A8),
    "ct-fp8-blocks": partial(
        compressed, weights=F8 | {"strategy": "block", "block_structure": [64, 64]}
    ),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces then end inside words and blocks."""
    monkeypatch.setattr(stack, "_PIECE_WEIGHTS", {"cpu": 75 * 128, "cuda": 75 * 128})


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_read_exactly_by_each_rank_and_serves(tmp_path, name):
    if name.startswith("ct"):
        pytest.importorskip("compressed_tensors")
    model = small_model(num_hidden_layers=1, num_key_value_heads=4)
    WRITERS[name](tmp_path, model)
    assert assert_read_exactly(tmp_path, model) == {"lm_head"}
    assert assert_read_exactly(tmp_path, model, ranks=4) == {"lm_head"}
    assert serves(tmp_path, model)

    real = declare(tmp_path).weight_bytes
    (tmp_path / "model.safetensors").unlink()
    assert declare(tmp_path, device="meta").weight_bytes == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize("writer", [awq, partial(gptq, group_size=64, desc_act=True, sym=False)])
def test_biases_stacked_modules_and_a_short_last_group(tmp_path, family, writer):
    model = small_model(family, intermediate_size=160)
    writer(tmp_path, model)
    assert assert_read_exactly(tmp_path, model, ranks=2) == {"lm_head"}
    assert serves(tmp_path, model)


def test_act_order_costs_no_padding_on_one_gpu_and_little_on_two(tmp_path):
    gptq(tmp_path, small_model(intermediate_size=2048, num_hidden_layers=1), 4, 128, desc_act=True)
    down = loaded(tmp_path)[3][2].weight
    assert (down.scheme.group, down.columns) == (128, 2048)
    assert 1024 < loaded(tmp_path, Place(1, 2))[3][2].weight.columns < 1024 * 1.3


def test_modules_that_the_checkpoint_leaves_alone_stay_floats(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = small_model()
    compressed(tmp_path, model, W4, ignore=["lm_head", "re:.*down_proj"])
    assert assert_read_exactly(tmp_path, model) == {"lm_head", "down_proj"}
    real = declare(tmp_path).weight_bytes
    (tmp_path / "model.safetensors").unlink()
    assert declare(tmp_path, device="meta").weight_bytes == pytest.approx(real, rel=0.02)


def test_a_quantised_head(tmp_path):
    model = small_model(vocab_size=304)
    gptq(tmp_path, model, dense=(), lm_head=True)
    assert assert_read_exactly(tmp_path, model, ranks=2) == set()
    assert serves(tmp_path, model)


@pytest.mark.parametrize("cause", ["one part is dense", "orders differ"])
def test_parts_that_share_no_layout_are_expanded_with_a_warning(
    tmp_path, cause, caplog, monkeypatch
):
    model = small_model("qwen3")
    if cause == "orders differ":
        usual = writers.groups_of
        monkeypatch.setattr(writers, "groups_of", lambda n, *a: usual(n.replace("k_", ""), *a))
    dense = ("lm_head", "k_proj") if cause == "one part is dense" else ("lm_head",)
    gptq(tmp_path, model, desc_act=True, sym=False, dense=dense)
    assert assert_read_exactly(tmp_path, model, ranks=2) == {"q_proj"}
    assert "model.layers.0.self_attn.q_proj" in caplog.text


@pytest.mark.parametrize(
    ("writer", "file", "config"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_old_checkpoints_keep_their_settings_in_a_file_of_their_own(tmp_path, writer, file, config):
    model = small_model()
    writer(tmp_path, model)
    edit_config(tmp_path, quantization_config=...)
    (tmp_path / file).write_text(json.dumps(config), encoding="utf-8-sig")
    assert serves(tmp_path, model)


def test_old_gptq_checkpoints_have_empty_biases_and_no_groups(tmp_path):
    model = small_model(num_hidden_layers=1)
    gptq(tmp_path, model)
    module = "model.layers.0.mlp.up_proj"
    edit_weights(tmp_path, {f"{module}.bias": torch.zeros(256), f"{module}.g_idx": None})
    assert serves(tmp_path, model)


def test_a_modules_tensors_may_lie_in_several_shards(tmp_path):
    model = small_model(num_hidden_layers=1)
    awq(tmp_path, model)
    tensors = load_file(tmp_path / "model.safetensors")
    files = {name: f"{at % 3}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert serves(tmp_path, model)
    (tmp_path / "1.safetensors").unlink()
    assert "lacks 1.safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("gpt-oss", writers.mxfp4),
        ("qwen3-moe", awq),
        ("mixtral", WRITERS["gptq-8-act-order"]),
        ("mixtral", WRITERS["fp8-blocks-e8m0"]),
    ],
)
def test_a_mixture_of_experts_stays_quantised(tmp_path, family, writer):
    model = small_model(family, intermediate_size=96)
    writer(tmp_path, model)
    mixture = declare(tmp_path).parts[-1].mixture
    assert isinstance(mixture.gate_up.weight, Quantised)
    assert isinstance(mixture.down.weight, Quantised)
    assert serves(tmp_path, model)


@pytest.mark.parametrize("inputs", [Span.all(256), Span(256, 64, 192)])
def test_each_expert_has_an_order_of_its_own(tmp_path, inputs):
    model = small_model("mixtral", num_hidden_layers=1)
    gptq(tmp_path, model, desc_act=True, sym=False)
    weights = weights_of(tmp_path)
    parts = [(f"model.layers.0.mlp.experts.{at}.down_proj", Span.all(128)) for at in range(4)]
    stacked = weights.linear(parts, inputs, experts=4)
    weights.fill()
    for at, wanted in enumerate(model.model.layers[0].mlp.experts.down_proj.data):
        own = stacked.rows(128 * at, 128 * (at + 1))
        own = own._replace(weight=own.weight._replace(order=stacked.weight.order[at]))
        assert torch.equal(matrix(own, inputs.size), wanted[:, inputs.start : inputs.stop])


@pytest.mark.parametrize("form", ["mxfp4", "transposed", "halves"])
def test_experts_in_one_tensor(tmp_path, form):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 192, 4, 16), dtype=torch.uint8)
    scales, bias = torch.randint(118, 130, (3, 192, 4), dtype=torch.uint8), torch.randn(3, 192)
    dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    stored = {
        "mxfp4": {"e_blocks": blocks, "e_scales": scales},
        "transposed": {"e": dense},
        "halves": {"e": dense.mT.contiguous()},
    }
    save_file(stored[form] | {"e_bias": bias}, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "mxfp4"}} if form == "mxfp4" else {}
    (tmp_path / "config.json").write_text(json.dumps(config))

    weights, rows, halves = weights_of(tmp_path), Span(96, 32, 96), form == "halves"
    options = {"halves": halves, "interleaved": not halves, "transposed": not halves}
    first, second = (
        weights.experts("e", 3, rows, Span(128, *part), True, **options)
        for part in ((0, 32), (32, 128))
    )
    weights.check()
    weights.fill()
    gate = torch.arange(32, 96)
    picked = torch.cat((gate, gate + 96) if halves else (2 * gate, 2 * gate + 1))
    ours = torch.cat((matrix(first, 32), matrix(second, 96)), dim=1)
    assert torch.equal(ours, dense.mT[:, picked].flatten(0, 1))
    assert torch.equal(first.bias.cpu(), bias[:, picked].flatten())
    assert second.bias is None
    assert isinstance(first.weight, Quantised) == (form == "mxfp4")
