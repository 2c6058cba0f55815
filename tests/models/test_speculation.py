"""Drafts change no token, whoever makes them and however the request samples."""

import random
from itertools import cycle

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from scipy.stats import chisquare

from redshard_router.engine import speculation
from redshard_router.messages import Request, Sampling
from redshard_router.settings import StartupError
from tests.models.common import VOCAB, Engine, greedy, random_model
from tests.models.test_families import small_engine
from tests.text.checkpoints import write_sentencepiece

FEW = dict.fromkeys(range(3), 9.0)
"""A bias that makes a random model repeat itself, so that its history predicts it."""


def save(folder, family, noise=0.0, **changes):
    model = random_model(family, **changes)
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def mixed_requests(bias=FEW):
    rng = random.Random(0)
    stem = rng.choices(range(3), k=40)
    ways = [
        {},
        {"sampling": Sampling(logit_bias=bias), "logprobs": 2},
        {"sampling": Sampling(0.7, 4, 0.9, 0.01, 1.1, 0.1, 0.05, seed=3, logit_bias=bias)},
        {"sampling": Sampling(1.0, seed=4, logit_bias=bias), "stop_tokens": {2}, "min_tokens": 19},
        {"sampling": Sampling(frequency_penalty=0.3, logit_bias=bias), "logprobs": 0},
    ]
    return [Request(n, [*stem, n], 45 + n, **way) for n, way in enumerate(ways)]


def guided_requests():
    """The third grammar cannot be rolled back, and the fourth ends among its drafts."""
    flags = {"type": "array", "minItems": 9, "items": {"enum": ["aa", "ab", True]}}
    compact = {"whitespace_flexible": False}
    grammars = [
        LLMatcher.grammar_from_json_schema(flags, compact),
        LLMatcher.grammar_from_regex("([0-1]{2}[,;]){30}"),
        'start: one "-" /(01|10)+-/\none[max_tokens=9]: /[01]{9}/',
        'start: "0101010101010101010101"',
        None,
    ]
    digits = {3 + ord(digit): 9.0 for digit in "01"}
    pairs = zip(mixed_requests(digits), grammars, strict=True)
    return [replace(r, grammar=grammar, stop_tokens={2}, min_tokens=0) for r, grammar in pairs]


def outcome(engine, requests=mixed_requests):
    tokens = engine.run(requests())
    assert not any(done.error for update in engine.updates for done in update.finished)
    scored = [i for update in engine.updates for i in update.ids if i in (1, 4)]
    scores = [score.logprob for update in engine.updates for score in update.scores]
    ordered = sorted(zip(scored, scores, strict=True), key=lambda pair: pair[0])
    return tokens, [score for _, score in ordered]


def accepted_share(engine):
    updates = engine.updates
    return sum(update.accepted for update in updates) / sum(update.drafted for update in updates)


@pytest.mark.parametrize(
    ("family", "depth", "drafted"), [("llama", 4, True), ("gemma3", 7, False), ("llama", 1, False)]
)
def test_replies_are_those_without_drafts(family, depth, drafted, tmp_path):
    save(target := tmp_path / "target", family)
    save(draft := tmp_path / "draft", family, noise=0.01)
    tokens, scores = outcome(small_engine(target, speculate=0, kv_cache_tokens=176))
    engine = small_engine(
        target, speculate=depth, draft=draft if drafted else None, kv_cache_tokens=176
    )
    assert outcome(engine) == (tokens, pytest.approx(scores, abs=1e-3))
    assert 0.05 < accepted_share(engine) < 1 and any(engine.cached)
    assert engine.preemptions or family == "gemma3"


@pytest.mark.parametrize("drafted", [False, True])
def test_replies_under_grammars_are_those_without_drafts(drafted, tmp_path):
    save(write_sentencepiece(tmp_path), "llama")
    tokens, scores = outcome(small_engine(tmp_path, kv_cache_tokens=128), guided_requests)
    engine = small_engine(
        tmp_path, speculate=4, draft=tmp_path if drafted else None, kv_cache_tokens=128
    )
    assert outcome(engine, guided_requests) == (tokens, pytest.approx(scores, abs=1e-3))
    assert engine.preemptions and min(map(len, tokens[:4])) > 10
    assert engine.run(guided_requests()[:4]) == tokens[:4] and 0 < accepted_share(engine) < 1


def test_a_model_that_drafts_for_itself_is_always_right(tmp_path):
    save(tmp_path, "llama")
    engine = small_engine(tmp_path, speculate=3, draft=tmp_path)
    outcome(engine)
    assert accepted_share(engine) == 1


def test_a_draft_model_sits_out_of_plain_steps_and_catches_up(tmp_path, monkeypatch):
    model, passes, turns = save(tmp_path, "llama"), [], cycle([False] * 21 + [True] * 2)
    engine = small_engine(tmp_path, speculate=3, draft=tmp_path)
    (draft,), forward = engine.worker.helpers, engine.worker.helpers[0].forward
    monkeypatch.setattr(draft, "forward", lambda plan: passes.append(plan) or forward(plan))
    monkeypatch.setattr(speculation.Speculation, "_can_draft", lambda *_: next(turns))
    assert engine.run([Request(0, [5] * 9, 90)]) == [greedy(model, [5] * 9, 90)]
    assert accepted_share(engine) == 1 and len(passes) < len(engine.kinds) / 3


def test_a_draft_model_serves_a_model_with_windows(tmp_path):
    model, requests = save(tmp_path / "target", "gemma3"), [Request(0, [5] * 30, 20)]
    save(tmp_path / "draft", "llama")
    engine = small_engine(tmp_path / "target", speculate=2, draft=tmp_path / "draft")
    assert engine.run(requests) == [greedy(model, [5] * 30, 20)]


def test_drafts_stop_at_the_context_limit(tmp_path):
    model = save(tmp_path, "llama")
    engine = small_engine(tmp_path, speculate=15, draft=tmp_path, max_model_len=48)
    assert engine.run([Request(0, [5] * 9, 39)]) == [greedy(model, [5] * 9, 39)]


@torch.no_grad()
def test_sampled_tokens_follow_the_models_distribution(tmp_path, monkeypatch):
    """The third token is drawn behind a draft, or after one has been rejected."""
    monkeypatch.setattr(speculation, "MATCH", 1)
    model, prompt, count = save(tmp_path, "llama"), [0, 0, 1, 1, 2, 2, 0, 2, 1], 1500
    engine, bias = Engine(tmp_path, speculate=2, max_num_seqs=64), dict.fromkeys(FEW, 100.0)
    sampling = Sampling(2.0, logit_bias=bias)
    outputs = []
    for first in range(0, count, 20):
        seeds = range(first, first + 20)
        outputs += engine.run([Request(n, prompt, 4, replace(sampling, seed=n)) for n in seeds])
        assert 0 <= accepted_share(engine) < 1

    paths = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = model(torch.cat([torch.tensor([prompt]).expand(27, -1), paths], 1)).logits
    chances = (logits[:, -4:-1, :3].double() / 2).softmax(2).gather(2, paths[..., None]).prod(1)
    seen = [sum(output[:3] == path for output in outputs) for path in paths.tolist()]
    assert chisquare(seen, chances.flatten() * count).pvalue > 0.001


def test_a_draft_model_must_cover_the_tokenizer(tmp_path):
    save(tmp_path / "target", "llama")
    save(tmp_path / "draft", "llama", vocab_size=VOCAB - 9)
    with pytest.raises(StartupError, match="draft model has 291 tokens"):
        small_engine(tmp_path / "target", draft=tmp_path / "draft")
