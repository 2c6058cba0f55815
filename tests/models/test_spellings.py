"""Configs and tensor names as published checkpoints have them, against Transformers."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from redshard_router.messages import Request
from redshard_router.settings import StartupError
from redshard_server.models.config import parse_config
from redshard_server.models.families import FAMILIES, Unsupported
from redshard_server.models.llama import Llama
from redshard_server.models.rope import rope_table
from tests.models.common import Engine, greedy, random_model
from tests.models.test_hybrid import HYBRID

PROMPT, CPU = list(range(100, 200)), torch.device("cpu")
SIZES = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 12,
    "num_attention_heads": 8,
}  # fmt: skip
LINEAR = {"rope_type": "linear", "factor": 8.0}
TERSE = {
    "gemma-3-4b": {
        "model_type": "gemma3", "torch_dtype": "bfloat16",
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
            "num_hidden_layers": 34, "sliding_window": 1024, "rope_scaling": LINEAR,
        },
    },
    "gemma-3-flat": SIZES | {
        "model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 300,
        "rope_scaling": None, "sliding_window_pattern": 4, "query_pre_attn_scalar": 168,
    },
    "gpt-oss": SIZES | {"model_type": "gpt_oss"},
    "gpt-oss-flat": SIZES | {
        "model_type": "gpt_oss", "num_local_experts": 32, "rope_theta": 1000, "swiglu_limit": 7.0,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8192,
        },
    },
    "mixtral": SIZES | {"model_type": "mixtral"},
    "qwen3-moe": SIZES | {"model_type": "qwen3_moe", "use_sliding_window": True},
}  # fmt: skip


@pytest.mark.parametrize("name", TERSE)
def test_a_terse_old_config_means_what_transformers_makes_of_it(name):
    theirs = json.loads(
        AutoConfig.for_model(**deepcopy(TERSE[name])).to_json_string(use_diff=False)
    )
    ours, full = parse_config(TERSE[name], name), parse_config(theirs, name, spelled_out(theirs))
    for rope in ("rope", "local_rope"):
        if getattr(full, rope):
            tables = (rope_table(getattr(c, rope), 64, 9000, CPU) for c in (ours, full))
            assert torch.equal(*tables)
    rest = {"rope": {}, "local_rope": None, "dtype": None}
    assert replace(ours, **rest) == replace(full, **rest)


def spelled_out(raw):
    """The family with wrong assumptions, so that the file has to supply each of them."""
    family = FAMILIES[raw["model_type"]]
    spoilt = {
        key: not value if isinstance(value, bool) else value + 1
        for key, value in family.assumed.items()
        if isinstance(value, int | float)
    }
    unwritten = {"use_sliding_window"} - raw.keys()
    wrong = dict.fromkeys(family.assumed) | spoilt
    return family._replace(assumed={k: v for k, v in wrong.items() if k not in unwritten})


@pytest.mark.parametrize(
    ("family", "foreign"),
    [
        ("mistral", {"use_sliding_window": False, "max_window_layers": 2}),
        ("llama", {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": 1.0}),
        ("qwen2", {"query_pre_attn_scalar": 1, "rope_local_base_freq": 10, "mlp_bias": True}),
    ],
)
def test_another_familys_keys_change_nothing(tmp_path, family, foreign):
    model = random_model(family, **foreign)
    assert serves(tmp_path, model, model.config.to_dict() | foreign, model.state_dict())


def serves(folder, model, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return Engine(folder, device="cpu").run([Request(0, PROMPT, 8)]) == [greedy(model, PROMPT, 8)]


@pytest.mark.parametrize(
    ("body", "outer"), [("language_model.model.", ""), ("model.language_model.", "model.")]
)
def test_the_text_part_of_a_multimodal_gemma(tmp_path, body, outer):
    model = random_model("gemma3")
    tensors = {body + name: tensor for name, tensor in model.model.state_dict().items()}
    for name in (
        "vision_tower.vision_model.post_layernorm",
        "multi_modal_projector.mm_soft_emb_norm",
    ):
        tensors[f"{outer}{name}.weight"] = torch.ones(8)
    config = {"model_type": "gemma3", "text_config": model.config.to_dict()}
    assert serves(tmp_path, model, config, tensors)


def test_experts_in_one_tensor_as_transformers_holds_them(tmp_path):
    model = random_model(
        "qwen3-moe", norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=2
    )
    assert "model.layers.1.mlp.experts.gate_up_proj" in model.state_dict()
    assert serves(tmp_path, model, model.config.to_dict(), model.state_dict())


def test_gemma_never_runs_in_float16(tmp_path):
    assert parse_config(TERSE["gemma-3-4b"] | {"torch_dtype": "float16"}, "").dtype == "bfloat16"
    random_model("gemma3").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="overflow float16"):
        Engine(tmp_path, device="cpu", dtype="float16")


def test_gpt_oss_names_no_dtype_and_is_bfloat16():
    assert parse_config(TERSE["gpt-oss"], "").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "key", "value", "kind"),
    [
        ("gemma-3-flat", "final_logit_softcapping", 30.0, Unsupported),
        ("gemma-3-flat", "use_bidirectional_attention", True, Unsupported),
        ("gemma-3-flat", "layer_types", ["full_attention"], StartupError),
        ("mixtral", "is_causal", False, Unsupported),
        ("mixtral", "sliding_window", -1, StartupError),
        ("gpt-oss", "swiglu_limit", 5.0, Unsupported),
        ("mixtral", "num_experts_per_tok", 9, StartupError),
    ],
)
def test_only_a_sound_config_may_fall_back(name, key, value, kind):
    with pytest.raises(StartupError, match=key) as caught:
        parse_config(TERSE[name] | {key: value}, name)
    assert caught.type is kind


def test_qwen3_5_with_routed_experts_and_a_shared_one(tmp_path):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48, "num_experts": 12}
    model = random_model("llama", **HYBRID | sizes | {"model_type": "qwen3_5_moe_text"})
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path)
    assert isinstance(engine.worker.model, Llama)
    assert engine.run([Request(0, PROMPT, 8)]) == [greedy(model, PROMPT, 8)]
