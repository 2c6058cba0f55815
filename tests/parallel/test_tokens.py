"""Every sharding gives the tokens and scores of an unsharded engine."""

import random
from functools import cache

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from redshard_router.messages import Request, Sampling
from redshard_server.models.place import Place
from redshard_server.parallel.messages import Layout
from tests.models.common import Engine, random_model
from tests.parallel.common import ShardedEngine, running_team
from tests.text.checkpoints import write_sentencepiece

VOCAB, TOKENIZER = 301, 292  # neither splits evenly
SETTINGS = {
    "dtype": "float32", "kv_cache_tokens": 224, "max_num_batched_tokens": 48, "max_num_seqs": 8,
}  # fmt: skip
SAMPLINGS = [
    {},
    {"temperature": 0.8, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    {"temperature": 1.2, "logit_bias": {7: 3, 280: 3}},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.1},
]


def plain(family, **changes):
    return lambda folder: random_model(family, vocab_size=VOCAB, **changes).save_pretrained(folder)


MODELS = {
    "llama": plain("llama", num_hidden_layers=3),
    "llama-biased": plain("llama-biased"),
    "qwen2": plain("qwen2"),
    "phi3": plain("phi3"),
    "gemma3": plain("gemma3"),
}


def workload():
    rng = random.Random(0)
    stem = rng.choices(range(TOKENIZER), k=70)
    kinds = [{"sampling": Sampling(seed=seed, **how)} for seed, how in enumerate(SAMPLINGS)]
    kinds += [
        {"logprobs": 3, "prompt_logprobs": 2},
        {"grammar": LLMatcher.grammar_from_regex("([a-c]{2}[0-9]){50}")},
        {"min_tokens": 9, "stop_tokens": frozenset(range(40, 280))},
    ]
    return [
        Request(i, [*stem[: 1 + 11 * i], i], rng.randint(10, 20), **kind)
        for i, kind in enumerate(kinds)
    ]


def outcome(engine):
    tokens = engine.run(workload())
    scores = [s for u in engine.updates for _, part in u.prompt_scores for s in part]
    scores += [score for update in engine.updates for score in update.scores]
    return tokens, [(s.rank, s.top_ids) for s in scores], [s.logprob for s in scores]


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    @cache
    def build(model):
        MODELS[model](folder := write_sentencepiece(tmp_path_factory.mktemp(model)))
        return folder, outcome(Engine(folder, TOKENIZER, **SETTINGS))

    return build


@pytest.fixture(scope="module", params=[2, 4])
def team(request):
    with running_team(request.param) as team:
        yield team


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_sharding_changes_no_token(team, model, stages, unsharded):
    folder, (tokens, ranks, logprobs) = unsharded(model)
    layout = Layout((len(team.channels) + 1) // stages, stages)
    engine = ShardedEngine(team, layout, folder, TOKENIZER, **SETTINGS)
    assert outcome(engine) == (tokens, ranks, pytest.approx(logprobs, abs=1e-3))
    assert len(ranks) > 20 and all(len(output) >= 10 for output in tokens)


def test_only_filters_and_scores_gather_the_logits(team, unsharded, monkeypatch):
    widths, gather = [], Place.gather
    monkeypatch.setattr(Place, "gather", lambda p, x: widths.append(x.shape[1]) or gather(p, x))
    ranks = len(team.channels) + 1
    engine = ShardedEngine(team, Layout(ranks), unsharded("llama")[0], TOKENIZER, **SETTINGS)
    seen = []
    for request in workload():
        widths.clear()
        engine.run([replace(request, prompt=[1], max_tokens=1)])
        seen.append(max(widths))
    whole = -(-VOCAB // ranks)
    assert seen == [1, 1, 1, whole, whole, whole, 1, 1]
