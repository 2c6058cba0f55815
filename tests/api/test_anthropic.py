"""Anthropic's routes, through its client and against its types."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api import fake_engine
from tests.api.agent import CALLS, RAIN, ROUND_TRIP, SAID, TEXT, THOUGHT
from tests.api.harness import MODEL

MESSAGES = "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"name": "rain", "input_schema": RAIN},
    {"name": "now", "input_schema": {"type": "object"}},
]
BODY = {"messages": HI, "max_tokens": 200}


def ask(agent, text=SAID, *, stream=False, **fields):
    fields = agent.saying(text) | BODY | fields
    if not stream:
        return Message.model_validate(agent.anthropic.messages.create(**fields).to_dict())
    with agent.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_blocks_and_can_be_sent_back(agent, stream, display):
    reply = ask(
        agent, stream=stream, tools=TOOLS, thinking={"type": "adaptive", "display": display}
    )
    thinking, words, *calls = reply.content
    assert (thinking.thinking, words.text) == ("" if display == "omitted" else THOUGHT, TEXT)
    assert ([(call.name, call.input) for call in calls], reply.stop_reason) == (CALLS, "tool_use")
    assert reply.usage.cache_read_input_tokens == fake_engine.CACHED_TOKENS
    counted = agent.anthropic.messages.count_tokens(model=MODEL, messages=HI, tools=TOOLS)
    assert counted.input_tokens == reply.usage.input_tokens + 1 == len(agent.request["prompt"])

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ["wet", [text("noon")]], strict=True)
    ]
    ask(
        agent,
        tools=TOOLS,
        messages=[*HI, said("assistant", *reply.content), said("user", *results)],
    )
    assert agent.prompt == ROUND_TRIP


def test_events_have_anthropics_types_and_order(agent):
    events = agent.events(MESSAGES, **BODY, tools=TOOLS, **agent.saying()["extra_body"])
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    frame = [(e["type"], e.get("index")) for e in events if e["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", at) for at in range(4) for edge in ("start", "stop")]
    assert frame == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words", "reason"),
    [
        ({}, [" one two"], "end_turn"),
        ({"max_tokens": 1}, [" one"], "max_tokens"),
        ({"max_tokens": 0}, [], "max_tokens"),
        ({"stop_sequences": ["tw"]}, [" one "], "stop_sequence"),
    ],
)
def test_stop_reasons(agent, stream, fields, words, reason):
    reply = ask(agent, " one two", stream=stream, **fields)
    assert ([block.text for block in reply.content], reply.stop_reason) == (words, reason)
    assert reply.stop_sequence == fields.get("stop_sequences", [None])[0]


def test_a_model_that_needs_no_parsing_writes_to_the_end_of_its_context(fake_server):
    fields = {
        "model": MODEL,
        "messages": HI,
        "max_tokens": 9999,
        "extra_body": {"ignore_eos": True},
    }
    with fake_server.anthropic.messages.stream(**fields) as events:
        reply = events.get_final_message()
    assert reply.content[0].text == fake_server.anthropic.messages.create(**fields).content[0].text
    assert reply.stop_reason == "model_context_window_exceeded"


def test_openais_newer_name_for_the_limit_wins_here_too(agent):
    fields = agent.saying(max_completion_tokens=2)
    reply = agent.anthropic.messages.create(**fields, messages=HI, max_tokens=99)
    assert (reply.usage.output_tokens, reply.stop_reason) == (2, "max_tokens")


def test_a_limit_beyond_the_context_truncates_no_prompt_that_fits(agent):
    fields = agent.saying("a", truncate_prompt_tokens=-1)
    agent.anthropic.messages.create(**fields, messages=HI, max_tokens=8000)
    assert agent.prompt == "user:Hi|assistant:"


def test_what_claude_code_sends(agent):
    found = {"type": "tool_reference", "tool_name": "rain"}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "now"}}
    body = {
        "system": [
            text("x-anthropic-billing-header: 1"),
            text("Be brief.") | {"cache_control": {}},
        ],
        "messages": [
            said("user", text("a"), text("b")),
            said("system", text("c")),
            said("system", text("gone")) | {"clear_at": "next_user_message"},
            said("assistant", {"type": "redacted_thinking", "data": "?"}, text("d")),
            said(
                "user", text("e"), {"type": "tool_result", "tool_use_id": "1", "content": [found]}
            ),
            said("system", added),
        ],
        "tools": [
            tool | {"defer_loading": True} for tool in [*TOOLS, TOOLS[0] | {"name": "unseen"}]
        ],
        "max_tokens": 32000,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    agent.events(f"{MESSAGES}?beta=true", **body, **agent.saying()["extra_body"])
    assert agent.prompt == (
        "tools: rain now|effort: high|system:Be brief.|user:a\nb|system:c|assistant:d|"
        "tool:The tool rain is now loaded.|user:e|assistant:"
    )


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"messages": [*HI, said("assistant", text("So"))]}, "user:Hi|assistant:So"),
        ({"thinking": {"type": "disabled"}}, "user:Hi|assistant:<think></think>"),
    ],
)
def test_where_the_prompt_ends(agent, fields, prompt):
    ask(agent, **fields)
    assert agent.prompt == prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": {"type": "any"}},
        {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "rain"}},
        {"output_config": {"format": {"type": "json_schema", "schema": RAIN}}},
    ],
)
def test_what_is_enforced(agent, fields):
    ask(agent, **fields)
    assert "place" in agent.request["grammar"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"messages": [said("user", {"type": "image"})]}, "messages[0].content[0].type: "),
        ({"messages": [said("user", {"type": "text"})]}, "content[0]: the type text needs text"),
        ({"messages": [said("user", {"type": "thinking", "thinking": ""})]}, "needs the role"),
        (
            {
                "messages": [
                    said(
                        "assistant", {"type": "thinking", "thinking": "", "signature": "redshard:?"}
                    )
                ]
            },
            "damaged",
        ),
        ({"messages": [said("system")]}, "empty"),
        ({"system": " one" * 600}, "prompt is too long: 610 tokens > 511 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: "),
        ({"tool_choice": {"type": "any"}}, "no tool"),
        ({"mcp_servers": [{}]}, "mcp_servers: "),
        ({"n": 2}, "n: "),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type: "),
    ],
)
def test_refusals(agent, fields, cause):
    error = ErrorResponse.model_validate(agent.refusal(MESSAGES, BODY | fields)).error
    assert error.type == "invalid_request_error" and cause in error.message


def test_another_model_is_not_found(agent):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        agent.anthropic.messages.count_tokens(model="other", messages=HI)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_reaches_the_client(agent, stream):
    with pytest.raises(anthropic.APIStatusError, match="NaN") as caught:
        ask(agent, stream=stream, extra_body={"seed": fake_engine.FAIL})
    assert ErrorResponse.model_validate(caught.value.body).error.type == "api_error"
