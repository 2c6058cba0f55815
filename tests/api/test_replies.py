"""What a well-formed request gets. The fake engine answers with the prompt, repeated."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.api import fake_engine
from tests.api.harness import MODEL, wait_for
from tests.text.checkpoints import SMOLLM, hub_tokenizer

# The client marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def reference():
    return Tokenizer.from_file(str(hub_tokenizer(SMOLLM) / "tokenizer.json"))


def complete(server, prompt, **fields):
    """The text, finish reason and token count, which must not depend on streaming."""
    ask = {"model": MODEL, "prompt": prompt, "extra_body": fields}
    whole = server.client.completions.create(**ask)
    *chunks, last = server.client.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == whole.choices[0].text
    assert all(choice.text and choice.finish_reason is None for choice in choices[:-1])
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage) == ([], whole.usage)
    return whole.choices[0].text, whole.choices[0].finish_reason, whole.usage.completion_tokens


def test_a_completion_has_openais_shape(fake_server):
    reply = fake_server.client.completions.create(model=MODEL, prompt=" one two", max_tokens=3)
    assert (reply.object, reply.model) == ("text_completion", MODEL)
    assert reply.choices[0].text == " one two one"
    assert reply.usage.model_dump(exclude_none=True) == {
        "prompt_tokens": 2,
        "completion_tokens": 3,
        "total_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": fake_engine.CACHED_TOKENS},
    }


def test_a_stream_is_server_sent_events_that_end_with_done(fake_server):
    reply = fake_server.http.post("/v1/completions", json={"prompt": ' "a\n\0', "stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == ' "a\n\0' * 4


def test_chat_streams_the_role_once_with_the_first_text(fake_server):
    ask = {"model": MODEL, "messages": HELLO, "max_completion_tokens": 12}
    whole = fake_server.client.chat.completions.create(**ask)
    with fake_server.client.chat.completions.stream(**ask) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices[0]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert deltas[0].content
    assert (whole.object, chunks[0].object) == ("chat.completion", "chat.completion.chunk")
    assert whole.choices[0].message.content.startswith("system\nYou are a helpful")
    assert streamed.message.content == whole.choices[0].message.content
    assert streamed.finish_reason == whole.choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        ({"role": "user", "content": "a"}, "user\na"),
        ({"role": "assistant", "content": None}, "assistant\n"),
        ({"role": "assistant", "tool_calls": None}, "assistant\n"),
        ({"role": "developer", "content": "a"}, "system\na"),
        (
            {"role": "tool", "content": [{"type": "text", "text": text} for text in "ab"]},
            "user\nThe function returned: a\nb",
        ),
    ],
)
def test_each_form_of_content_reaches_the_template(fake_server, reference, message, rendered):
    ask = {"messages": [*HELLO, message], "max_tokens": 1, "return_token_ids": True}
    ids = fake_server.http.post("/v1/chat/completions", json=ask).json()["prompt_token_ids"]
    prompt = reference.decode(ids, skip_special_tokens=False)
    assert prompt.endswith(f"<|im_start|>{rendered}<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("prompt", [[1000, 2000], [[1000, 2000]]])
def test_token_ids_go_in_and_come_out_untouched(fake_server, prompt):
    ask = {"model": MODEL, "prompt": prompt, "extra_body": {"return_token_ids": True}}
    whole = fake_server.client.completions.create(**ask).choices[0]
    chunks = [c.choices[0] for c in fake_server.client.completions.create(**ask, stream=True)]
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == [1000, 2000]
    assert whole.token_ids == [t for chunk in chunks for t in chunk.token_ids] == [1000, 2000] * 8


def test_a_list_of_one_prompt_is_that_prompt(fake_server):
    assert complete(fake_server, [" one"], max_tokens=2) == (" one one", "length", 2)


def test_characters_split_over_tokens_arrive_whole(fake_server, reference):
    text = "नमस्ते 🦩 世界"
    count = len(reference.encode(text).ids)
    assert count > len(text)
    assert complete(fake_server, text, max_tokens=count) == (text, "length", count)


def test_invalid_and_unfinished_bytes_become_replacement_characters(fake_server, reference):
    lead, *_, trail = reference.encode("🦩").ids
    [word] = reference.encode(" one").ids
    text, _, _ = complete(fake_server, [trail, word, lead, word], max_tokens=3)
    assert text == "\ufffd one\ufffd"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (" two three", (" one", "stop", 3)),
        ("hre", (" one two t", "stop", 3)),
        (["ree", "three"], (" one two ", "stop", 3)),
        (" one", ("", "stop", 1)),
        (" one two!", (" one two three four one", "length", 5)),
        ([], (" one two three four one", "length", 5)),
    ],
)
def test_stop_strings(fake_server, stop, expected):
    assert complete(fake_server, " one two three four", max_tokens=5, stop=stop) == expected


def test_a_stop_string_frees_the_engine(fake_server):
    assert complete(fake_server, " one", stop="one", seed=fake_engine.HANG) == (" ", "stop", 1)
    assert wait_for(fake_server.is_idle)


@pytest.mark.parametrize("eos", ["<|endoftext|>", "<|im_end|>"])
def test_every_eos_ends_the_reply_unless_ignored(fake_server, eos):
    assert complete(fake_server, f" one{eos} two") == (" one", "stop", 2)
    ignored = complete(fake_server, f" one{eos} two", ignore_eos=True, max_tokens=3)
    assert ignored == (" one two", "length", 3)


def sampling_for(server, **fields):
    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, **fields})
    return server.received("Request")[-1]["sampling"]


def test_sampling_fields_reach_the_engine(fake_server):
    fields = {"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 2**64 - 1}
    fields |= {"repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 2}
    assert sampling_for(fake_server, **fields) == fields | {"logit_bias": {}}
    assert sampling_for(fake_server, seed=-2)["seed"] == 2**64 - 2


def test_the_generation_config_fills_in_and_each_request_gets_a_seed(fake_server):
    first, second = sampling_for(fake_server), sampling_for(fake_server, temperature=None)
    assert first.pop("seed") != second.pop("seed")
    assert first == second
    assert (first["temperature"], first["top_k"], first["top_p"]) == (0.6, 20, 1)


@pytest.mark.parametrize("top_k", [-1, 0, 2**31, 10**30])
def test_a_top_k_that_excludes_nothing_is_off(fake_server, top_k):
    assert sampling_for(fake_server, top_k=top_k)["top_k"] == 0


def test_default_lengths_stop_at_the_context(fake_server):
    assert complete(fake_server, " one")[1:] == ("length", 16)
    assert complete(fake_server, " one" * 255)[1:] == ("length", 1)
    ask = {"model": MODEL, "messages": HELLO, "extra_body": {"ignore_eos": True}}
    assert fake_server.client.chat.completions.create(**ask).usage.total_tokens == 256


def test_concurrent_requests_get_their_own_tokens(fake_server, reference):
    def ask(token):
        return complete(fake_server, [token], max_tokens=30)[0]

    tokens = range(1000, 1024)
    with ThreadPoolExecutor(len(tokens)) as threads:
        assert list(threads.map(ask, tokens)) == [reference.decode([t] * 30) for t in tokens]


def test_models_health_and_the_openapi_document(fake_server):
    [model] = fake_server.client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 256)
    assert fake_server.client.models.retrieve(MODEL) == model
    assert fake_server.http.get("/v1/models/org/other").json()["error"]["param"] == "model"
    assert fake_server.http.get("/health").status_code == 200
    document = fake_server.http.get("/openapi.json").json()
    assert "/v1/chat/completions" in document["paths"]
    top_p = document["components"]["schemas"]["ChatBody"]["properties"]["top_p"]
    assert top_p["anyOf"][0] == {"type": "number", "exclusiveMinimum": 0, "maximum": 1}


def test_metrics_account_for_a_request(fake_server):
    wait_for(fake_server.is_idle)
    before = fake_server.metrics()
    ask = {"prompt": " one two", "max_tokens": 5, "seed": fake_engine.PREEMPT}
    fake_server.http.post("/v1/completions", json=ask)
    change = {name: value - before[name] for name, value in fake_server.metrics().items()}
    assert {n: v for n, v in change.items() if v and "_bucket" not in n and "_sum" not in n} == {
        "requests_total:length": 1,
        "prompt_tokens_total": 2,
        "prefix_cache_hit_tokens_total": fake_engine.CACHED_TOKENS,
        "generation_tokens_total": 5,
        "preemptions_total": 1,
        "replica_routed_total:0": 1,
        "request_queue_seconds_count": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_seconds_count": 4,
        "request_prefill_seconds_count": 1,
        "request_decode_seconds_count": 1,
        "request_inference_seconds_count": 1,
        "request_time_per_token_seconds_count": 1,
        "request_duration_seconds_count": 1,
        "request_prompt_tokens_count": 1,
        "request_generation_tokens_count": 1,
        "request_max_tokens_count": 1,
        "decode_read_bytes_total": 4 * fake_engine.STEP_BYTES,
        "step_seconds_count:prefill": 1,
        "step_seconds_count:decode": 4,
    }
    assert change["step_seconds_bucket:decode:0.0007"] == 0
    assert change["step_seconds_bucket:decode:0.001"] == 4
    assert change["inter_token_seconds_sum"] == pytest.approx(change["request_decode_seconds_sum"])
    waited = change["request_queue_seconds_sum"] + change["request_prefill_seconds_sum"]
    assert 0 < waited < change["time_to_first_token_seconds_sum"]
