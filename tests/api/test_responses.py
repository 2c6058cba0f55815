"""/v1/responses, through OpenAI's client and against its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api import fake_engine
from tests.api.agent import CALLS, RAIN, ROUND_TRIP, SAID, TEXT, THOUGHT, written
from tests.api.harness import MODEL

RESPONSES = "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"type": "function", "name": "rain", "parameters": RAIN},
    {"type": "function", "name": "now", "parameters": None},
]


def ask(agent, said=SAID, *, stream=False, **fields):
    fields = agent.saying(said) | {"input": "Hi"} | fields
    if not stream:
        return Response.model_validate(agent.client.responses.create(**fields).to_dict())
    with agent.client.responses.stream(**fields) as events:
        return events.get_final_response()


def checked_events(agent, text, **body):
    """Each has OpenAI's type and its number, and the last agrees with those before it."""
    events = agent.events(RESPONSES, **agent.saying(text)["extra_body"] | body)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text
    return events


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_items_and_can_be_sent_back(agent, stream):
    reply = ask(agent, stream=stream, tools=TOOLS)
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text) == (THOUGHT, TEXT)
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (reply.status, [tool.name for tool in reply.tools]) == ("completed", ["rain", "now"])
    assert reply.usage.input_tokens == len(agent.request["prompt"])

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(
            calls, ["wet", [{"type": "input_text", "text": "noon"}]], strict=True
        )
    ]
    ask(agent, tools=TOOLS, input=[*HI, *reply.output, *results])
    assert agent.prompt == ROUND_TRIP


def test_the_order_of_events(agent):
    events = checked_events(agent, SAID, input="Hi", tools=TOOLS[:1], parallel_tool_calls=False)
    kinds = [e["type"].removeprefix("response.") for e in events if "delta" not in e]
    assert kinds == [
        *["created", "in_progress"],
        *["output_item.added", "content_part.added", "reasoning_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "content_part.added", "output_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.done", "output_item.done"],
        "completed",
    ]


def test_a_reply_that_is_cut_short_is_incomplete(agent):
    last = checked_events(agent, " one two three", input="Hi", max_output_tokens=2)[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == (
        "response.incomplete",
        "incomplete",
    )
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_model_that_needs_no_parsing(fake_server):
    fields = {"model": MODEL, "input": "Hi", "instructions": "Be brief.", "max_output_tokens": 9999}
    with fake_server.client.responses.stream(**fields) as events:
        assert events.get_final_response().output_text == "system\nBe brief."


def test_what_codex_sends(agent):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    said = {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": "a"}],
    }
    body = {
        "input": [{"type": "additional_tools", "role": "developer", "tools": [patch]}, said, *HI],
        "tools": [
            {"type": "namespace", "name": "clock", "description": "Time.", "tools": TOOLS[1:]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "1",
    }
    calls = written("clock.now", {}) + written("patch", {"input": '+ "a"\n'})
    now, patched = output = checked_events(agent, calls, **body)[-1]["response"]["output"]
    assert (now["namespace"], now["name"]) == ("clock", "now")
    assert (patched["type"], patched["input"]) == ("custom_tool_call", '+ "a"\n')

    result = {"type": "custom_tool_call_output", "call_id": patched["call_id"], "output": "done"}
    checked_events(agent, "", **body | {"input": [*body["input"], *output, result]})
    assert agent.prompt == (
        f"tools: clock.now patch|effort: low|system:a|user:Hi|"
        f"assistant:{calls}|tool:done|assistant:"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "name": "rain"}},
        {
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS},
        },
        {"text": {"format": {"type": "json_schema", "name": "rain", "schema": RAIN}}},
    ],
)
def test_what_is_enforced(agent, fields):
    ask(agent, **fields)
    assert "place" in agent.request["grammar"]


def namespace(name, count, **fields):
    tools = [{"type": "function", "name": f"f{at}"} for at in range(count)]
    return {"type": "namespace", "name": name, "tools": tools, **fields}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": " one" * 600}, "input"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [namespace("n", 1, description="x" * 65537)]}, "tools"),
        ({"tools": [namespace("a", 1024), namespace("b", 1)]}, "tools"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"metadata": {"a": "\ud800"}}, "metadata"),
    ],
)
def test_refusals(agent, fields, param):
    assert agent.refusal(RESPONSES, {"input": "Hi"} | fields)["error"]["param"] == param


def test_a_failure_reaches_the_client(agent):
    events = agent.events(RESPONSES, input="Hi", seed=fake_engine.FAIL)
    last = TypeAdapter(ResponseStreamEvent).validate_python(events[-1])
    assert (last.type, last.response.error.message) == ("response.failed", "the logits hold NaN")
    with pytest.raises(openai.InternalServerError, match="NaN"):
        ask(agent, extra_body={"seed": fake_engine.FAIL})
