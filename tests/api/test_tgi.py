"""TGI's routes, through huggingface_hub's client where it reaches them."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from tests.api import fake_engine
from tests.api.fake_engine import score
from tests.api.harness import MODEL
from tests.api.test_choices import HELLO, ONE, TWO


@pytest.fixture
def client(fake_server):
    return InferenceClient(base_url=fake_server.url, token="none")


def generate(server, inputs=" one two", route="/generate", **parameters):
    body = json.dumps({"inputs": inputs, "parameters": parameters})
    return server.http.post(route, content=body, headers={"content-type": "application/json"})


def test_only_the_root_lists_its_reply_and_puts_the_prompt_first(fake_server):
    assert generate(fake_server, max_new_tokens=1).json() == {"generated_text": " one"}
    at_root = generate(fake_server, route="/", max_new_tokens=1)
    assert at_root.json() == [{"generated_text": " one two one"}]


def test_details(client):
    reply = client.text_generation(
        " one two<|im_end|>", details=True, decoder_input_details=True, top_n_tokens=2,
        return_full_text=False,
    )  # fmt: skip
    details = reply.details
    assert (reply.generated_text, details.finish_reason) == (" one two", "eos_token")
    assert (details.generated_tokens, details.seed) == (3, None)
    assert [(t.id, t.text, t.logprob, t.special) for t in details.tokens[1:]] == [
        (TWO, " two", score(TWO, 2).logprob, False),
        (2, "<|im_end|>", score(2, 2).logprob, True),
    ]
    assert [(t.text, t.logprob) for t in details.prefill[:2]] == [
        (" one", None),
        (" two", score(TWO, 0).logprob),
    ]
    assert [top["id"] for top in details.top_tokens[0]] == [ONE + 1, ONE]


@pytest.mark.parametrize("seed", [5, fake_engine.BURST])
@pytest.mark.parametrize(
    ("ask", "text", "reason"),
    [
        ({"max_new_tokens": 5}, " one🦩 two", "length"),
        ({"stop": ["🦩 two"]}, " one🦩 two", "stop_sequence"),
        ({}, " one🦩 two", "eos_token"),
    ],
)
def test_a_stream_has_an_event_for_each_token(client, ask, text, reason, seed):
    ask = ask | {"details": True, "do_sample": True, "seed": seed, "return_full_text": False}
    whole = client.text_generation(" one🦩 two<|im_end|>", **ask)
    *_, last = events = list(client.text_generation(" one🦩 two<|im_end|>", **ask, stream=True))
    assert [event.index for event in events] == [*range(1, whole.details.generated_tokens + 1)]
    assert [dict(e.token) for e in events] == [dict(token) for token in whole.details.tokens]
    assert "".join(event.token.text for event in events if not event.token.special) == text
    assert all(event.generated_text is event.details is None for event in events[:-1])
    assert last.generated_text == whole.generated_text == text
    assert (last.details.finish_reason, last.details.seed) == (reason, seed)
    assert last.details.input_length == 6


def test_headers(fake_server):
    whole = generate(fake_server, max_new_tokens=3).headers
    assert (whole["x-prompt-tokens"], whole["x-generated-tokens"]) == ("2", "3")
    parts = sum(int(whole[f"x-{part}-time"]) for part in ("validation", "queue", "inference"))
    assert parts <= int(whole["x-total-time"]) <= parts + 3
    stream = generate(fake_server, route="/generate_stream", max_new_tokens=1)
    assert stream.headers["x-compute-characters"] == whole["x-compute-characters"] == "8"
    assert "[DONE]" not in stream.text


@pytest.mark.parametrize(
    ("body", "temperature"),
    [
        ({}, 1),
        ({"parameters": {}}, 0),
        ({"parameters": {"temperature": 1}}, 0),
        ({"parameters": {"temperature": 0.5, "do_sample": False}}, 0.5),
        ({"parameters": {"top_p": 0.5}}, 1),
    ],
)
def test_the_defaults_are_tgis_and_not_the_models(fake_server, body, temperature):
    fake_server.http.post("/generate", json={"inputs": "<|im_end|>", **body})
    request = fake_server.received("Request")[-1]
    assert (request["sampling"]["temperature"], request["sampling"]["top_k"]) == (temperature, 0)
    assert request["max_tokens"] == 255


def test_truncation_and_a_grammar_reach_the_engine(fake_server, client):
    grammar = {"type": "json", "value": {"properties": {"marker": {}}}}
    client.text_generation(" one two", truncate=1, max_new_tokens=1, grammar=grammar)
    request = fake_server.received("Request")[-1]
    assert request["prompt"] == [TWO] and "marker" in request["grammar"]


def test_best_of_lists_the_others(client):
    reply = client.text_generation("a", best_of=3, do_sample=True, details=True, max_new_tokens=2)
    others = reply.details.best_of_sequences
    assert len({reply.details.seed, *(other.seed for other in others)}) == 3
    assert [other.generated_text for other in others] == [reply.generated_text] * 2


@pytest.mark.parametrize("route", ["/generate", "/generate_stream", "/"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": -1},
        {"max_new_tokens": 0},
        {"max_new_tokens": 255},
        {"typical_p": 0.9},
        {"watermark": True},
        {"best_of": 2},
        {"adapter_id": "other"},
        {"grammar": {"type": "regex", "value": "("}},
    ],
    ids=str,
)
def test_a_refusal_has_tgis_shape_and_names_the_parameter(fake_server, route, parameters):
    before, reply = fake_server.metrics(), generate(fake_server, route=route, **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    [name] = parameters
    assert reply.json()["error"].startswith(f"Input validation error: parameters.{name}: ")
    assert fake_server.outcomes(before) == {"rejected": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_raises_the_matching_error(client, stream):
    with pytest.raises(ValidationError, match="inputs: the prompt has no tokens"):
        client.text_generation("", stream=stream)
    with pytest.raises(GenerationError, match="NaN"):
        list(client.text_generation("a", seed=fake_engine.FAIL, stream=stream))


def test_a_long_input_is_not_repeated_in_many_sequences(fake_server):
    asked = {"truncate": 1, "max_new_tokens": 1, "best_of": 128, "do_sample": True}
    for full, status in ((False, 200), (True, 422)):
        reply = generate(fake_server, "a " * 300_000, return_full_text=full, **asked)
        assert reply.status_code == status


def test_a_wrong_method_has_tgis_shape(fake_server):
    reply = fake_server.http.get("/generate")
    assert (reply.status_code, reply.json()["error"]) == (405, "Method Not Allowed")


def test_tokenize_gives_ranges_of_bytes(fake_server):
    assert generate(fake_server, "é one", "/tokenize").json()[-1] == {
        "id": ONE, "text": " one", "start": 2, "stop": 6
    }  # fmt: skip
    for bad in (5, "\ud800"):
        assert generate(fake_server, bad, "/tokenize").json()["error_type"] == "validation"


def test_info(fake_server):
    info = fake_server.http.get("/info").json()
    assert (info["model_id"], info["model_sha"], info["max_total_tokens"]) == (MODEL, None, 256)


@pytest.mark.parametrize("model", [None, "tgi"])
def test_the_clients_chat_needs_no_model_name_and_keeps_its_schema(fake_server, client, model):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "marker"}}}
    chunks = client.chat_completion(HELLO, model=model, response_format=form, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).startswith("system\n")
    assert "marker" in fake_server.received("Request")[-1]["grammar"]
