"""The engine against PEFT, on small random checkpoints."""

import random

import pytest
import torch

from redshard_router.messages import Request
from redshard_router.settings import StartupError
from tests.lora.common import Engine, fine_tuned, offered
from tests.models.common import VOCAB, greedy, random_model
from tests.models.test_hybrid import hybrid_model

NEW = 6
KINDS = {
    "all": {},
    "rslora": {"r": 20, "use_rslora": True, "target_modules": ".*(o|down|gate|k|qkv)_proj"},
    "patterns": {
        "rank_pattern": {"down_proj": 18, r"layers\.0\..*_proj": 2},
        "alpha_pattern": {"^model.layers.1.self_attn.o_proj": 20, "proj": 99, "up_proj": 1},
    },
    "one-layer": {"target_modules": ["v_proj", "gate_up_proj"], "layers_to_transform": 1},
}


def prompt_of(length):
    return random.Random(length).choices(range(VOCAB), k=length)


@pytest.mark.filterwarnings("ignore:.*_pattern keys")
@pytest.mark.parametrize("family", ["qwen3", "llama-biased", "phi3", "gemma3", "hybrid"])
def test_adapters_in_one_batch_each_match_peft(family, tmp_path, monkeypatch):
    monkeypatch.setattr("redshard_router.engine.adapters.LOAD_BYTES", 20_000)  # a few modules
    base = hybrid_model() if family == "hybrid" else random_model(family)
    base.save_pretrained(tmp_path)
    tuned = {name: fine_tuned(base, tmp_path / name, **kind) for name, kind in KINDS.items()}
    # One slot too few, so that an adapter takes the place of another of other modules and rank.
    adapters = offered([tmp_path / name for name in KINDS], max_loras=3)
    engine = Engine(tmp_path, adapters, max_num_batched_tokens=128)
    chosen = {name: offer.adapter for name, offer in adapters.offered.items()}
    cases = [(name, prompt_of(length)) for length in (70, 3) for name in (None, *KINDS)]
    outputs = engine.run(
        [
            Request(index, prompt, NEW, logprobs=0, adapter=chosen.get(name))
            for index, (name, prompt) in enumerate(cases)
        ]
    )
    scores = [(i, s.logprob) for u in engine.updates for i, s in zip(u.ids, u.scores, strict=True)]

    for index, ((name, prompt), output) in enumerate(zip(cases, outputs, strict=True)):
        ids, ours = torch.tensor([prompt + output]), [s for i, s in scores if i == index]
        with torch.no_grad():
            theirs, plain = (
                model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
                for model in (tuned.get(name, base), base)
            )
        assert output == theirs.argmax(-1).tolist()
        assert ours == pytest.approx(theirs.max(-1).values.tolist(), abs=2e-4)
        assert name is None or ours != pytest.approx(plain[range(NEW), output].tolist(), abs=2e-3)
    assert max(update.running for update in engine.updates) > 4
    assert not any(engine.cached)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    (base := random_model("qwen3")).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return base, folder


def test_a_quantised_base_takes_adapters(qwen, tmp_path):
    base, folder = qwen
    tuned = fine_tuned(base, tmp_path)
    engine = Engine(folder, adapters := offered([tmp_path]), quantize="int4")
    model = engine.worker.model
    for linear in (linear for part in model.parts for linear in part.linears.values()):
        parts = model.weights.linears[linear.key].parts
        rounded = linear.weight.dequantise().split([rows.size for _, rows in parts])
        for (name, _), weight in zip(parts, rounded, strict=True):
            tuned.base_model.model.get_submodule(name).base_layer.weight.data.copy_(weight)
    request = Request(0, prompt_of(20), 12, adapter=adapters.offered[tmp_path.name].adapter)
    assert engine.run([request]) == [greedy(tuned, request.prompt, 12)]


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_the_head_is_refused_as_its_adapter_would_not_be_applied(tmp_path):
    (base := random_model("llama")).save_pretrained(tmp_path)
    tuned = fine_tuned(base, tmp_path / "head", target_modules=["q_proj", "lm_head"])
    tuned.save_pretrained(tmp_path / "head", save_embedding_layers=False)
    with pytest.raises(StartupError, match="lm_head is not a module that can be adapted"):
        Engine(tmp_path, offered([tmp_path / "head"]))


def test_a_mixture_of_experts_takes_adapters_on_its_attention_alone(tmp_path):
    (base := random_model("qwen3-moe")).save_pretrained(tmp_path)
    tuned = fine_tuned(base, tmp_path / "a", target_modules=["q_proj", "v_proj", "o_proj"])
    adapters = offered([tmp_path / "a"], allow_runtime_lora_updating=True)
    engine = Engine(tmp_path, adapters)
    request = Request(0, prompt_of(20), 12, adapter=adapters.offered["a"].adapter)
    assert engine.run([request]) == [greedy(tuned, request.prompt, 12)]
    assert not [name for name in engine.ready.adaptable if "expert" in name or name[-5:] == ".gate"]


def test_only_the_modules_in_use_get_room_unless_more_adapters_may_come(qwen, tmp_path):
    base, folder = qwen
    fine_tuned(base, tmp_path, target_modules=["o_proj"])
    fixed = Engine(folder, offered([tmp_path])).ready.adaptable
    assert fixed == {f"layers.{index}.self_attn.o_proj": (64, 128) for index in range(2)}
    assert len(Engine(folder, offered([], allow_runtime_lora_updating=True)).ready.adaptable) == 14
    assert Engine(folder, offered([], max_loras=4)).worker.adapters is None
