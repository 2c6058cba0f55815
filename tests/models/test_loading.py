import json

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from redshard_router.messages import Request
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import Unsupported, read_config
from redshard_server.models.formats.stored import open_checkpoint
from redshard_server.models.place import Place
from redshard_server.worker import device
from tests.formats.common import declare
from tests.models.common import LLAMA3, YARN, Engine, greedy, random_model

PROMPT = list(range(100, 200))


@pytest.fixture
def model(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    return model


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))


def edit_weights(folder, changes):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()} | changes
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")


def serves(folder, model, **settings):
    engine = Engine(folder, device="cpu", **settings)
    return engine.run([Request(0, PROMPT, 8)]) == [greedy(model, PROMPT, 8)]


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        Engine(folder, device="cpu", **settings)
    return str(caught.value)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_old_spelling_of_rope(model, tmp_path, key):
    scaling = {k: v for k, v in LLAMA3.items() if not k.startswith("rope")} | {key: "llama3"}
    edit_config(tmp_path, rope_parameters=..., rope_theta=500, rope_scaling=scaling)
    assert serves(tmp_path, model)


@pytest.mark.parametrize(
    "options",
    [
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 1.7},
        {"mscale": 1.0, "mscale_all_dim": 0.3},
    ],
)
def test_yarns_options(tmp_path, options):
    rope = YARN | {"original_max_position_embeddings": 128} | options
    model = random_model("llama", rope_parameters=rope)
    model.save_pretrained(tmp_path)
    assert serves(tmp_path, model)


def test_a_config_saved_by_notepad(model, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert serves(tmp_path, model)


def test_a_config_may_hold_infinity_as_python_writes_it(model, tmp_path):
    edit_config(tmp_path, time_step_limit=[0.0, float("inf")])
    assert serves(tmp_path, model)


def test_an_index_that_outlived_its_shards_is_passed_over(model, tmp_path):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert serves(tmp_path, model)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    assert "index.json: weight_map: Expected `object`" in refusal(tmp_path)


def test_only_the_listed_shards_are_read_and_a_missing_one_is_named(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "consolidated.safetensors").write_bytes(b"not read")
    assert serves(tmp_path, model)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    assert f"{shard.name} is damaged or incomplete" in refusal(tmp_path)
    shard.write_text("version https://git-lfs.example/spec/v1\nsize 9\n")
    assert f"{shard.name} is a Git LFS pointer" in refusal(tmp_path)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(tmp_path)


def test_opening_a_checkpoint_copies_no_weights(tmp_path):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    save_file({"large": torch.ones(1 << 24)}, tmp_path / "model.safetensors")
    before = private_bytes()
    tensors = open_checkpoint(tmp_path)
    assert tensors["large"].min() == 1
    assert private_bytes() - before < tensors["large"].nbytes / 4


def test_a_pipeline_stage_still_refuses_layers_that_no_stage_holds(model, tmp_path):
    edit_weights(tmp_path, {"model.layers.2.input_layernorm.weight": torch.ones(64)})
    with pytest.raises(StartupError, match=r"no place for model\.layers\.2"):
        declare(tmp_path, Place(stages=2))


def test_a_stored_head_is_used_even_if_the_config_says_tied(model, tmp_path):
    edit_config(tmp_path, tie_word_embeddings=True)
    assert serves(tmp_path, model)


@pytest.mark.parametrize("keep_table", [True, False])
def test_a_tied_table_may_be_stored_as_the_head(tmp_path, keep_table, monkeypatch):
    model = random_model("qwen3")
    model.save_pretrained(tmp_path)
    changes = {"lm_head.weight": model.lm_head.weight.data}
    edit_weights(tmp_path, changes | ({} if keep_table else {"model.embed_tokens.weight": None}))
    assert serves(tmp_path, model)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # packing copies
    ours = Engine(tmp_path, device="cpu").worker.model
    assert ours.head.weight is ours.embedding


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": None}, "no weights for lm_head.weight"),
        ({"model.layers.1.mlp.up_proj.weight": None}, "no weights for model.layers.1.mlp.up_proj"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "no place for model.layers.0.mlp"),
        ({"model.norm.weight": torch.ones(1)}, "model.norm.weight has shape [1]"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "is stored as int8"),
    ],
)
def test_bad_weights_are_refused(model, tmp_path, changes, cause):
    edit_weights(tmp_path, changes)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "each layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "t5"}, "model_type 't5'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
    ],
)
def test_a_config_that_the_native_decoder_cannot_honour_is_passed_on(
    model, tmp_path, changes, cause
):
    edit_config(tmp_path, **changes)
    with pytest.raises(Unsupported, match=cause):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "2"}}, "unusable RoPE parameters"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "unusable RoPE parameters"),
        ({"hidden_size": ...}, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(model, tmp_path, changes, cause):
    edit_config(tmp_path, **changes)
    assert cause in refusal(tmp_path)


def test_the_context_limit_follows_the_cache(model, tmp_path):
    assert Engine(tmp_path, device="cpu", kv_cache_tokens=160).ready.max_model_len == 160
    assert "holds 160 tokens" in refusal(tmp_path, kv_cache_tokens=160, max_model_len=200)
    assert "the model's is 512" in refusal(tmp_path, max_model_len=513)


@pytest.mark.parametrize(
    ("stored", "native", "chosen"),
    [("bfloat16", True, "bfloat16"), ("bfloat16", False, "float32"), ("float16", True, "float32")],
)
def test_the_cpu_gets_a_dtype_that_it_computes_natively(monkeypatch, stored, native, chosen):
    monkeypatch.setattr(device, "_cpu_has_bfloat16", lambda: native)
    dtype = device.choose_dtype(Settings(model="m"), stored, torch.device("cpu"))
    assert dtype == getattr(torch, chosen)
