"""Long RoPE, under which a sequence's length decides the angles of all its tokens."""

import json

import pytest
import torch

from redshard_router.messages import Request
from redshard_router.settings import StartupError
from redshard_server.models.config import parse_config, read_config
from tests.models.common import random_model
from tests.models.test_families import make_requests, small_engine

SHORT, LONG = [1, 1.1, 1.2, 1.5, 2, 2], [1.3, 2, 3, 5, 8, 9]


@pytest.fixture
def model(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG}
    model = random_model("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    return model


@torch.no_grad()
def check(engine, model, requests):
    """Against Transformers with no cache, so that every token sees the whole sequence afresh."""
    for request, output in zip(requests, engine.run(requests), strict=True):
        tokens = request.prompt.copy()
        for _ in range(request.max_tokens):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert request.prompt + output == tokens


def test_short_long_and_crossing_sequences_match_transformers(model, tmp_path):
    engine, text = small_engine(tmp_path), make_requests(100)[0].prompt
    check(engine, model, [Request(0, text[:58], 7)])
    assert not engine.preemptions
    check(engine, model, [Request(0, text, 5)])
    assert engine.cached == [0]
    check(engine, model, [Request(n, text[:n], 9) for n in (20, 58, 64, 65)])
    assert engine.cached == [16, 48, 48, 64] and engine.preemptions == 2


def test_a_context_within_the_original_one_needs_no_switch(model, tmp_path):
    engine = small_engine(tmp_path, max_model_len=64)
    check(engine, model, [Request(0, list(range(55)), 9)])
    assert not engine.capacity.rope_switch


def test_the_old_spelling_and_a_wrong_count_of_factors(model, tmp_path):
    raw = json.loads((tmp_path / "config.json").read_text()) | {"rope_parameters": None}
    scaling = {"type": "su", "short_factor": SHORT, "long_factor": LONG}
    raw |= {"rope_scaling": scaling, "partial_rotary_factor": 0.75}
    assert parse_config(raw, "").rope == read_config(tmp_path).rope | {"type": "su"}
    with pytest.raises(StartupError, match="6 frequencies, but 5 factors"):
        parse_config(raw | {"rope_scaling": scaling | {"long_factor": LONG[1:]}}, "")
