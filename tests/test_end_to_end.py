"""The real server in float32, through the official client, against Transformers."""

import random

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.api.harness import MODEL, RealServer, wait_for
from tests.models.common import VOCAB, greedy, random_model
from tests.text.checkpoints import SMOLLM, write_sentencepiece

NEW = 40
FLAGS = ["--dtype=fp32", "--max-num-batched-tokens=48", "--kv-cache-tokens=288"]
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, counted the ships in the bay, and "
    "wrote their names in a book that nobody else had ever read. One night the book was gone. "
) * 9


class Subject:
    def __init__(self, server, model, words):
        self.server, self.model, self.words = server, model, words
        self.rng = random.Random(0)

    def prompts(self, *lengths):
        """Each begins with a token of its own, so that none finds another in the cache."""
        return [[self.rng.randrange(VOCAB), *self.words[n : 2 * n - 1]] for n in lengths]

    def check(self, prompts):
        """Returns how each metric changed. The engine is paused until all prompts are queued."""
        server = self.server
        before, (engine,) = server.metrics(), psutil.Process(server.process.pid).children()
        engine.suspend()
        try:
            streams = [
                server.client.completions.create(
                    model=MODEL, prompt=prompt, max_tokens=NEW, temperature=0, stream=True,
                    extra_body={"ignore_eos": True, "return_token_ids": True},
                )
                for prompt in prompts
            ]  # fmt: skip
        finally:
            engine.resume()
        output = [[t for chunk in s for t in chunk.choices[0].token_ids] for s in streams]
        assert output == [greedy(self.model, prompt, NEW) for prompt in prompts]
        wait_for(server.is_idle)
        return {name: value - before.get(name, 0) for name, value in server.metrics().items()}


@pytest.fixture(scope="module", params=["smollm", "llama", "mistral", "qwen2", "qwen3"])
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm":
        name, words = SMOLLM, PreTrainedTokenizerFast.from_pretrained(SMOLLM).encode(TEXT)
        model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    else:
        name, words = folder, random.Random(0).choices(range(VOCAB), k=400)
        model = random_model(request.param)
        model.save_pretrained(write_sentencepiece(folder))
        model.lm_head.register_forward_hook(hide_ids_past_the_tokenizer(folder))
    with RealServer(name, folder, *FLAGS) as server:
        yield Subject(server, model, words)


def hide_ids_past_the_tokenizer(folder):
    size = len(PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")))
    return lambda module, args, logits: logits.index_fill(-1, torch.arange(size, VOCAB), -torch.inf)


def test_alone(subject):
    change = subject.check(subject.prompts(19))
    assert change["step_seconds_count:prefill"] == 1
    assert change["step_seconds_count:decode"] + change["draft_tokens_accepted_total"] == NEW - 1
    assert change["generation_tokens_total"] == NEW


def test_in_a_mixed_batch(subject):
    change = subject.check(subject.prompts(3, 70, 1))
    assert change["step_seconds_count:mixed"] > 0 and not change["preemptions_total"]


def test_chunked_and_then_from_a_warm_cache(subject):
    prompts = subject.prompts(150)
    cold, warm = subject.check(prompts), subject.check(prompts)
    assert (cold["step_seconds_count:prefill"], cold["prefix_cache_hit_tokens_total"]) == (4, 0)
    assert (warm["step_seconds_count:prefill"], warm["prefix_cache_hit_tokens_total"]) == (1, 144)


def test_under_preemption(subject):
    assert subject.check(subject.prompts(45, 44, 46, 30, 29))["preemptions_total"] > 0


def test_a_chat_with_default_flags(tmp_path):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with RealServer(SMOLLM, tmp_path) as server:
        ask = server.client.chat.completions.create
        whole = ask(model=MODEL, messages=messages, temperature=0).choices[0]
        assert "Paris" in whole.message.content and whole.finish_reason == "stop"

        with ask(model=MODEL, messages=messages, stream=True, extra_body={"ignore_eos": True}) as s:
            next(s)
            assert server.http.post("/v1/completions", json={"prompt": [10**9]}).status_code == 400
            next(s)
        wait_for(server.is_idle)
        assert server.outcomes() == {"stop": 1, "abort": 1, "rejected": 1}

        warm = {
            "model": MODEL,
            "messages": messages,
            "temperature": 1.5,
            "seed": 7,
            "max_tokens": 30,
        }
        streamed = "".join(c.choices[0].delta.content or "" for c in ask(**warm, stream=True))
        assert streamed == ask(**warm).choices[0].message.content
    assert "Attention: torch" in server.log or torch.cuda.is_available()
    assert "Loading weights" in server.log
