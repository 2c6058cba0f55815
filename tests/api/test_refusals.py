"""A bad request gets a 4xx in OpenAI's shape that names the field, and costs others nothing."""

import json

import openai
import pytest

from redshard_router.api.intake import MAX_MARKS
from redshard_router.settings import MAX_BODY_BYTES
from tests.api import fake_engine
from tests.api.harness import MODEL, Server, wait_for
from tests.text.checkpoints import GPT2, copy_tokenizer

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": " one"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}


def post(server, route, content):
    return server.http.post(route, content=content, headers={"content-type": "application/json"})


def refusal(server, route, content, status=400):
    """The error, once it is known to be counted once and to have reached no engine."""
    before, submitted = server.metrics(), len(server.received("Request"))
    reply = post(server, route, content)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["type"], error["code"]) == ("invalid_request_error", status)
    assert server.outcomes(before) == {"rejected": 1}
    assert len(server.received("Request")) == submitted
    return error


def refusal_of(server, route, status=400, **fields):
    return refusal(server, route, json.dumps(GOOD[route] | {"stream": True} | fields), status)


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), 10**400, "hot", "nan", True]),
        ("top_p", [0, 1.5, float("nan")]),
        ("top_k", [-2, 1.5]),
        ("min_p", [-0.1, 2]),
        ("repetition_penalty", [0, 1e-300, 1e300]),
        ("presence_penalty", [3, float("-inf")]),
        ("frequency_penalty", [-3]),
        ("seed", [2**64, -(2**63) - 1]),
        ("max_tokens", [-1, 256, 2**64, True, "five", 5.5]),
        ("max_completion_tokens", [0, 256]),
        ("stop", ["", 5, ["a"] * 65, "a" * 1025, "\ud800"]),
        ("stream", ["yes"]),
        ("n", [129, 0, 10**30]),
        ("logprobs", [-1, 21, "yes"]),
        ("top_logprobs", [2**40, 3]),
        ("prompt_logprobs", [-1, 21]),
        ("stop_token_ids", [[49152], [1] * 65]),
        ("truncate_prompt_tokens", [0, -2]),
        ("cache_salt", ["", "a" * 1025, "\ud800"]),
        ("priority", [2**63]),
        ("bad_words", [["a"]]),
        ("best_of", [2]),
        ("chat_template_kwargs", [{"messages": []}]),
        (
            "logit_bias",
            [{"5": 101}, {"a": 1}, {"-1": 1}, {"49152": 1}, dict.fromkeys(range(1025), 1)],
        ),
        ("tools", [[{"type": "function", "function": {"name": "f"}}] * 2]),
        ("tool_choice", ["required", "unknown"]),
        ("response_format", [{"type": "json_schema"}, {"type": "text", "value": "a"}]),
        ("guided_regex", ["(", "\ud800"]),
        ("min_tokens", [-1, 256]),
    ],
)
def test_a_bad_value_is_refused_by_name(fake_server, route, field, values):
    for value in values:
        error = refusal_of(fake_server, route, **{field: value})
        assert error["param"] == field, value
        assert error["message"].startswith(f"{field}: ")


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_neutral_values_and_fields_that_change_nothing_are_accepted(fake_server, route):
    neutral = {"n": 1, "logprobs": False, "echo": None, "logit_bias": {}, "tools": []}
    neutral |= {"response_format": {"type": "text"}, "length_penalty": 1.0, "user": "someone"}
    assert fake_server.http.post(route, json=GOOD[route] | neutral).status_code == 200


@pytest.mark.parametrize("spell", [float, str])
def test_numbers_may_be_spelt_as_vllm_allows(fake_server, spell):
    numbers = {"max_tokens": 3, "top_k": 7, "seed": 1234, "temperature": 0.5}
    body = GOOD[COMPLETIONS] | {name: spell(value) for name, value in numbers.items()}
    assert fake_server.http.post(COMPLETIONS, json=body).status_code == 200
    request = fake_server.received("Request")[-1]
    assert (request | request["sampling"]).items() >= numbers.items()


@pytest.mark.parametrize(
    ("prompt", "param"),
    [
        ("", "prompt"),
        ([], "prompt"),
        ([[]], "prompt"),
        (None, "prompt"),
        ("a\udc80", "prompt"),
        (["a", ""], "prompt"),
        (["a"] * 1025, "prompt"),
        ([49152], "prompt"),
        ([2**70], "prompt"),
        ([5, -1], "prompt[1]"),
    ],
)
def test_a_bad_prompt_is_refused(fake_server, prompt, param):
    assert refusal_of(fake_server, COMPLETIONS, prompt=prompt)["param"] == param


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ([{"role": "robot", "content": "a"}], "messages[0].role"),
        ([{"role": "user", "content": 5}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0].type"),
        ([{"role": "user", "content": "\ud800"}], "messages"),
        ([{"role": "user", "content": " one" * 1000}], "messages"),
    ],
)
def test_bad_messages_are_refused(fake_server, messages, param):
    assert refusal_of(fake_server, CHAT, messages=messages)["param"] == param


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, b'{"seed": %b}' % (b"9" * 5000)],
    ids=["empty", "cut short", "array", "invalid UTF-8", "deep", "long number"],
)
def test_a_body_that_is_no_json_object_is_refused(fake_server, body):
    assert "body" in refusal(fake_server, COMPLETIONS, body)["message"]


def test_a_body_over_the_cap_is_refused_with_or_without_a_length(fake_server):
    piece = b" " * (MAX_BODY_BYTES // 2 + 1)
    for body in (piece * 2, iter([piece, piece])):
        assert str(MAX_BODY_BYTES) in refusal(fake_server, COMPLETIONS, body, 413)["message"]


def test_a_body_with_too_many_values_is_refused_unparsed(fake_server):
    body = b'{"prompt": [' + b"7," * MAX_MARKS
    assert f"over {MAX_MARKS} commas" in refusal(fake_server, COMPLETIONS, body, 413)["message"]


def test_a_text_that_cannot_fit_is_refused_without_tokenising(fake_server):
    error = refusal_of(fake_server, COMPLETIONS, prompt="a" * 10**6)
    assert "1000000 characters" in error["message"]


def test_the_edges_of_the_context(fake_server):
    for prompt_tokens, max_tokens in [(255, 1), (250, 5), (250, 6)]:
        ask = {"prompt": " one" * prompt_tokens, "max_tokens": max_tokens}
        reply = fake_server.http.post(COMPLETIONS, json=ask).json()
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["total_tokens"] == prompt_tokens + max_tokens

    error = refusal_of(fake_server, COMPLETIONS, prompt=" one" * 250, max_tokens=7)
    assert error["param"] == "max_tokens"
    assert "256 tokens" in error["message"] and "needs 257" in error["message"]
    for prompt_tokens in (256, 257):
        error = refusal_of(fake_server, COMPLETIONS, prompt=" one" * prompt_tokens)
        assert error["param"] == "prompt"
        assert "is 256 tokens" in error["message"] and f": {prompt_tokens} " in error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": [[5] * 200] * 8, "n": 128, "prompt_logprobs": 20}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", " one" * 250], "max_tokens": 7}, "max_tokens"),
        (COMPLETIONS, {"prompt": "\ud800" + "a" * 999, "truncate_prompt_tokens": 1}, "prompt"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"echo": True}, "echo"),
        (
            CHAT,
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
        ),
        (CHAT, {"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"guided_regex": "a", "min_tokens": 1}, "min_tokens"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"guided_json": {"description": "x" * 2**19}, "n": 128}, "guided_json"),
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"guided_json": {"not": {}}}, "guided_json"),
        (CHAT, {"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        (
            CHAT,
            {"structured_outputs": {"structural_tag": "a"}},
            "structured_outputs.structural_tag",
        ),
        (CHAT, {"structured_outputs": {"grammar": "start: x"}}, "structured_outputs.grammar"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    ],
)
def test_what_cannot_be_done_whole_is_not_begun(fake_server, route, fields, param):
    assert refusal_of(fake_server, route, **fields)["param"] == param


def test_another_model_is_not_found(fake_server):
    assert refusal_of(fake_server, CHAT, 404, model="other")["param"] == "model"


def test_wrong_routes_and_methods_have_the_error_shape_and_no_outcome(fake_server):
    before = fake_server.metrics()
    assert fake_server.http.post("/v1/nothing").json()["error"]["code"] == 404
    reply = fake_server.http.get(COMPLETIONS)
    assert (reply.json()["error"]["code"], reply.headers["allow"]) == (405, "POST")
    assert fake_server.outcomes(before) == {}


def test_an_open_stream_outlives_bad_requests(fake_server):
    ask = {"model": MODEL, **GOOD[CHAT]}
    with fake_server.client.chat.completions.create(
        **ask, stream=True, seed=fake_engine.HANG
    ) as stream:
        with pytest.raises(openai.BadRequestError) as caught:
            fake_server.client.chat.completions.create(**ask, n=0)
        assert caught.value.param == "n"
        assert wait_for(lambda: fake_server.metrics()["requests_running"] == 1)
        assert fake_server.client.chat.completions.create(**ask).choices[0].message.content
        assert stream.response.status_code == 200
    assert wait_for(fake_server.is_idle)


def test_a_model_without_a_template_refuses_chat_alone(tmp_path):
    with Server(copy_tokenizer(GPT2, tmp_path)) as server:
        assert "no chat template" in refusal_of(server, CHAT)["message"]
        assert server.http.post(COMPLETIONS, json=GOOD[COMPLETIONS]).status_code == 200


def test_a_templates_refusal_reaches_the_client(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ raise_exception('no ' + messages[0].content) }}"
    )
    with Server(folder) as server:
        error = refusal_of(server, CHAT, messages=[{"role": "user", "content": "tea\ud800"}])
    assert error["message"] == "messages: the chat template refused them: no tea?"
