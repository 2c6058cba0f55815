"""What would be served wrongly, or not at all, is refused by name."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from redshard_router.messages import Ready
from redshard_router.peft import CONFIG, WEIGHTS, read_adapter
from redshard_router.settings import StartupError
from tests.lora.common import fine_tuned, offered
from tests.models.common import random_model
from tests.text.checkpoints import update_json

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def base():
    return random_model("qwen2")


@pytest.fixture
def folder(base, tmp_path):
    fine_tuned(base, tmp_path, target_modules=["q_proj"])
    return tmp_path


def refused(folder, words, **settings):
    adaptable = {f"layers.{index}.self_attn.q_proj": (64, 64) for index in range(2)}
    with pytest.raises(StartupError, match=re.escape(words)) as caught:
        offered([folder], **settings).bind(Ready(1, 1, 1, 1, adaptable=adaptable))
    assert f"the adapter {folder.name}" in str(caught.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "base_layer.bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [(0, 2), (0, 1)]}, "layer_replication"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
    ],
)
def test_variants_that_peft_computes_otherwise(base, tmp_path, options, words):
    fine_tuned(base, tmp_path, **options)
    refused(tmp_path, words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 8}, "not of rank 8"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ],
)
def test_bad_options(folder, fields, words):
    update_json(folder / CONFIG, **fields)
    refused(folder, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {k.replace("self_attn", "attention"): v for k, v in t.items()}, "0.attention.q"),
        (lambda t: {k.replace("layers.1", "layers.2"): v for k, v in t.items()}, "layers.2.self"),
        (lambda t: t | {B: torch.ones(32, 4)}, "shape (32, 64), but this model's has (64, 64)"),
        (lambda t: t | {B: t[B].to(torch.int8)}, "stored as I8"),
        (lambda t: t | {"extra": torch.ones(1)}, "extra is not"),
        (lambda t: t | {k[11:]: v.clone() for k, v in t.items()}, "adapted twice"),
        (lambda t: {A: t[A]}, "only one of"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_tensors_that_bind_to_nothing(folder, change, words):
    save_file(change(load_file(folder / WEIGHTS)), folder / "new")
    (folder / "new").replace(folder / WEIGHTS)
    refused(folder, words)


def test_damaged_and_missing_files(folder):
    whole = (folder / WEIGHTS).read_bytes()
    header = json.dumps({k: {"dtype": "F32", "shape": [4, 4], "data_offsets": [i, i + 1]}
                         for i, k in enumerate((A, B))}).encode()  # fmt: skip
    short = len(header).to_bytes(8, "little") + header + bytes(2)
    for data in (b"", b"version https://git-lfs", whole[:40], whole[:-1], short):
        (folder / WEIGHTS).write_bytes(data)
        refused(folder, "damaged or incomplete")
    for name in (WEIGHTS, CONFIG):
        (folder / name).unlink()
        refused(folder, f"lacks {name}")


def test_limits_and_names(folder):
    refused(folder, "has rank 4, but --max-lora-rank is 2", max_lora_rank=2)
    refused(folder, "stands for the base model", served_model_name=(folder.name,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_are_read_exactly(folder, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(tensors, folder / WEIGHTS)
    matrix = read_adapter(folder)["layers.0.self_attn.q_proj"].b
    assert torch.equal(torch.frombuffer(matrix.data, dtype=dtype).view(matrix.shape), tensors[B])
