"""Qwen3.5, whose recurrent layers cannot be wound back to a cached prefix."""

import json

import pytest
from safetensors.torch import load_file, save_file

from redshard_router.engine import states
from redshard_router.messages import Request
from tests.models.common import greedy, random_model
from tests.models.test_families import NEW, make_requests, small_engine

HYBRID = {
    "model_type": "qwen3_5_text", "head_dim": 32, "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    },
}  # fmt: skip


def hybrid_model():
    model = random_model("llama", **HYBRID)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a memory of hundreds of tokens, so that a wrong one shows
            weight.data -= 5
    return model


@pytest.fixture(scope="module")
def model():
    return hybrid_model()


def test_it_matches_transformers_through_chunks_hits_and_preemptions(model, tmp_path, monkeypatch):
    monkeypatch.setattr(states, "MIN_PAGES", 2)
    model.save_pretrained(tmp_path)
    engine = small_engine(tmp_path)

    def check(requests):
        assert engine.run(requests) == [greedy(model, r.prompt, r.max_tokens) for r in requests]
        return engine.cached

    (long,) = make_requests(150)
    assert check([long]) == [0] and check([long]) == [128]
    branches = [Request(n, [*long.prompt[:70], n], 9) for n in range(2)]
    assert [check([branch]) for branch in branches] == [[0], [64]]
    check(make_requests(3, 70, 1))
    assert "mixed" in engine.kinds
    check(make_requests(45, 44, 46, 30, 29))
    assert engine.preemptions


def test_the_text_part_of_a_multimodal_checkpoint(model, tmp_path):
    model.save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = load_file(file := tmp_path / "model.safetensors")
    names = {name: name.replace("language_model.", "") for name in stored}
    moved = {names[n].replace("model.", "model.language_model."): t for n, t in stored.items()}
    extra = {name: stored["lm_head.weight"].clone() for name in ("model.visual.x", "mtp.fc.weight")}
    save_file(moved | extra, file)
    (request,) = make_requests(20)
    assert small_engine(tmp_path).run([request]) == [greedy(model, request.prompt, NEW)]
