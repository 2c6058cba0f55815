"""Every sharding gives the tokens and scores of an unsharded engine."""

import random
from contextlib import ExitStack
from functools import cache, lru_cache
from itertools import accumulate

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from redshard_router.engine import speculation
from redshard_router.messages import Request, Sampling, Start
from redshard_router.settings import Settings
from redshard_server.models.place import Place
from redshard_server.parallel.messages import Layout
from tests.formats.writers import gptq, small_model
from tests.lora.common import fine_tuned, offered
from tests.models.common import random_model
from tests.models.test_hybrid import HYBRID
from tests.parallel.common import ShardedEngine, running_team
from tests.text.checkpoints import write_sentencepiece

VOCAB, TOKENIZER = 301, 292  # neither splits evenly
SETTINGS = Settings(
    model="test", dtype="float32", max_model_len=96, kv_cache_tokens=224, max_num_seqs=8,
    max_num_batched_tokens=48, speculate=0,
)  # fmt: skip
SAMPLINGS = [
    {},
    {"temperature": 0.8, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    {"temperature": 1.2, "logit_bias": {7: 3, 280: 3}},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.1},
]


def plain(family, **changes):
    return lambda folder: random_model(family, vocab_size=VOCAB, **changes).save_pretrained(folder)


def adapted(folder):
    (base := random_model("qwen3", vocab_size=VOCAB)).save_pretrained(folder)
    fine_tuned(base, folder / "tuned")


MODELS = {
    "llama": plain("llama", num_hidden_layers=5),
    "mixtral": plain("mixtral"),
    "gptq-act-order": lambda folder: gptq(folder, small_model(vocab_size=VOCAB), desc_act=True),
    "lora": adapted,
    "llama-biased": plain("llama-biased"),
    "phi3": plain("phi3"),
    "gemma3": plain("gemma3"),
    "gpt-oss": plain("gpt-oss"),
    "qwen3-moe": plain("qwen3-moe"),
    "qwen3.5": plain("llama", **HYBRID),
}
LAYOUTS = [Layout(2, 1), Layout(1, 2), Layout(4, 1), Layout(2, 2)]
CASES = [
    pytest.param(layout, model, id=f"{model}-tp{layout.tensor}-pp{layout.stages}")
    for layout in LAYOUTS
    for model in list(MODELS)[: None if layout.size == 2 else 4]  # four ranks are slow on few cores
]


def workload(adapter=None):
    rng = random.Random(0)
    stem = rng.choices(range(TOKENIZER), k=70)
    kinds = [{"sampling": Sampling(seed=seed, **how)} for seed, how in enumerate(SAMPLINGS)]
    kinds += [
        {"logprobs": 3, "prompt_logprobs": 2},
        {"grammar": LLMatcher.grammar_from_regex("([a-c]{2}[0-9]){50}")},
        {"min_tokens": 5, "stop_tokens": frozenset(range(40, 280))},
    ]
    return [
        Request(
            i,
            [*stem[: 1 + 11 * i], i],
            rng.randint(6, 9),
            **kind,
            adapter=adapter if i % 3 else None,
        )
        for i, kind in enumerate(kinds)
    ]


def outcome(engine, adapter):
    tokens = engine.run(workload(adapter))
    scores = [s for u in engine.updates for _, part in u.prompt_scores for s in part]
    scores += [score for update in engine.updates for score in update.scores]
    ranks = [(score.rank, score.top_ids) for score in scores]
    return engine.ready, tokens, ranks, [score.logprob for score in scores]


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    @cache
    def build(model):
        MODELS[model](folder := write_sentencepiece(tmp_path_factory.mktemp("model")))
        adapters = offered(list(folder.glob("tuned")))
        start = Start(SETTINGS, str(folder), TOKENIZER, adapters=adapters.room)
        adapter = next((offer.adapter for offer in adapters.offered.values()), None)
        return start, adapter, outcome(ShardedEngine(None, None, start), adapter)

    return build


@pytest.fixture(scope="module")
def team():
    """Gives a team of some size. There is one at a time, so the tests are in order of size."""
    with ExitStack() as stack:
        yield lru_cache(1)(lambda ranks: stack.close() or stack.enter_context(running_team(ranks)))


@pytest.mark.parametrize(("layout", "model"), CASES)
def test_sharding_changes_no_token(team, layout, model, unsharded):
    start, adapter, (ready, tokens, ranks, logprobs) = unsharded(model)
    engine = ShardedEngine(team(layout.size), layout, start)
    assert outcome(engine, adapter) == (ready, tokens, ranks, pytest.approx(logprobs, abs=1e-3))
    assert len(ranks) > 20 and all(len(output) >= 6 for output in tokens)
    assert bool(adapter) == (model == "lora")


@pytest.mark.parametrize(
    ("layout", "draft"), [(Layout(4), True), (Layout(2, 2), True), (Layout(1, 4), False)]
)
def test_drafts_change_no_token(team, layout, draft, unsharded, monkeypatch):
    monkeypatch.setattr(speculation, "MATCH", 1)
    plain, _, (_, tokens, *_) = unsharded("llama")
    settings, folder = replace(SETTINGS, speculate=3), plain.folder if draft else None
    engine = ShardedEngine(team(4), layout, replace(plain, settings=settings, draft_folder=folder))
    assert outcome(engine, None)[1] == tokens
    unsharded_engine = ShardedEngine(None, None, plain)
    for grammar in (None, LLMatcher.grammar_from_regex("([01]{3}2){20}")):
        sampling = Sampling(logit_bias={3 + ord(digit): 20 for digit in "012"})
        requests = [Request(0, [1], 40, sampling, grammar=grammar)]
        assert engine.run(requests) == unsharded_engine.run(requests)
        assert sum(update.accepted for update in engine.updates) > 5


def test_only_filters_and_scores_gather_the_logits(team, unsharded, monkeypatch):
    widths, gather = [], Place.gather
    monkeypatch.setattr(Place, "gather", lambda p, x: widths.append(x.shape[1]) or gather(p, x))
    engine, seen = ShardedEngine(team(4), Layout(4), unsharded("llama")[0]), []
    for request in workload():
        widths.clear()
        engine.run([replace(request, prompt=[1], max_tokens=1)])
        seen.append(max(widths))
    assert seen == [1, 1, 1, 76, 76, 76, 1, 1]


def test_a_pipeline_has_a_step_in_flight_for_each_stage(team, unsharded, monkeypatch):
    engine, calls = ShardedEngine(team(4), Layout(1, 4), unsharded("llama")[0]), []
    for name, change in (("forward", 1), ("result", -1)):
        method = getattr(engine.worker, name)
        monkeypatch.setattr(
            engine.worker, name, lambda *plan, m=method, c=change: calls.append(c) or m(*plan)
        )
    requests = [Request(index, [index + 1], 12) for index in range(4)]
    assert engine.run(requests) == ShardedEngine(None, None, unsharded("llama")[0]).run(requests)
    in_flight = list(accumulate(calls))
    assert set(in_flight[16:-16]) == {3, 4}
