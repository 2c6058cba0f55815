"""Tool calls and reasoning in chat completions, and the flags that shape a chat."""

import json

import pytest

from redshard_router.api.chats import ChatRenderer
from redshard_router.api.tools import choose_tools, past_call
from redshard_router.api.types import ApiError, Chat
from redshard_router.settings import Settings, StartupError
from redshard_router.text.replies import Tool
from redshard_router.text.tokenizer import Tokenizer
from tests.api.agent import ARGUMENTS, CALLS, RAIN, ROUND_TRIP, SAID, TEXT, THOUGHT, written
from tests.api.harness import Server, wait_for
from tests.replies.families import FAMILIES
from tests.text.checkpoints import update_json

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [function("rain", parameters=RAIN), function("now")]


def ask(agent, text=SAID, *, stream=False, extra=(), **fields):
    fields = agent.saying(text, **dict(extra)) | {"messages": HI, "tools": TOOLS} | fields
    if not stream:
        return agent.client.chat.completions.create(**fields)
    with agent.client.chat.completions.stream(
        **fields, stream_options={"include_usage": True}
    ) as events:
        return events.get_final_completion()


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_is_parsed_and_can_be_sent_back(agent, stream, logprobs):
    reply = ask(agent, stream=stream, n=2, logprobs=logprobs)
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
        assert (message.content, calls(choice), choice.finish_reason) == (TEXT, CALLS, "tool_calls")
        assert not logprobs or 2 * len(choice.logprobs.content) == reply.usage.completion_tokens
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
    thought = agent.tokenizer.encode(f"<think>{THOUGHT}", add_special_tokens=False)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * len(thought)

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["wet", "noon"], strict=True)
    ]
    ask(agent, messages=[*HI, message, *results])
    assert (agent.prompt, agent.request["grammar"]) == (ROUND_TRIP, None)


def test_choices_appear_in_order_though_the_first_is_slower_to_speak(agent):
    # Only the first two follow the script, which opens with tokens that show nothing.
    reply = ask(agent, "<think></think>a", stream=True, n=3, stop="|")
    assert [choice.index for choice in reply.choices] == [0, 1, 2]


def test_a_call_is_introduced_once_in_a_stream(agent):
    chunks = agent.client.chat.completions.create(
        **agent.saying(), messages=HI, tools=TOOLS, stream=True
    )
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    named = [
        (d.index, d.type, d.function.name) for d in deltas if d.id or d.type or d.function.name
    ]
    assert named == [(0, "function", "rain"), (1, "function", "now")]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_left_out(agent, stream):
    message = ask(agent, stream=stream, extra={"include_reasoning": False}).choices[0].message
    assert (message.content, hasattr(message, "reasoning")) == (TEXT, False)


def test_a_second_call_ends_a_reply_that_may_have_one(agent):
    aborts = len(agent.received("Abort"))
    [choice] = ask(agent, parallel_tool_calls=False).choices
    assert (calls(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")
    assert wait_for(lambda: len(agent.received("Abort")) == aborts + 1)


@pytest.mark.parametrize(
    ("cut", "reason"), [({"max_tokens": 16}, "length"), ({"stop": "days"}, "stop")]
)
def test_a_call_that_is_cut_short_says_so(agent, cut, reason):
    [choice] = ask(agent, written("rain", ARGUMENTS), **cut).choices
    assert (choice.finish_reason, choice.message.content) == (reason, None)
    assert choice.message.tool_calls[0].function.arguments.startswith('{"place')


def test_tgis_spellings_of_a_schema_and_of_a_past_call(agent):
    called = {
        "role": "assistant",
        "tool_calls": [function("rain", arguments=ARGUMENTS) | {"id": "0"}],
    }
    tools = [function("rain", arguments=RAIN)]
    ask(agent, messages=[*HI, called, *HI], tools=tools, tool_choice="required")
    assert "place" in agent.request["grammar"]
    assert written("rain", ARGUMENTS) in agent.prompt


def test_tool_choice_none_hides_the_tools(agent):
    [choice] = ask(agent, tool_choice="none").choices
    assert (choice.message.tool_calls, agent.prompt) == (None, "user:Hi|assistant:")


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"tool_choice": "required"}, ["rain", "now"]),
        ({"tool_choice": function("now")}, ["now"]),
        ({"tool_choice": "now"}, ["now"]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": TOOLS[:1]},
                }
            },
            ["rain"],
        ),
        ({"tools": [TOOLS[0], function("now", strict=True)]}, ["rain", "now"]),
        ({"response_format": {"type": "json_object"}}, ["rain", "now"]),
    ],
)
def test_a_grammar_holds_the_allowed_tools_and_the_prompt_lists_all(agent, fields, allowed):
    ask(agent, **fields)
    assert [name for name in ("rain", "now") if f'"{name}\\' in agent.request["grammar"]] == allowed
    assert agent.prompt.startswith("tools: rain now|")


@pytest.mark.parametrize(
    ("effort", "prompt"),
    [("low", "effort: low|user:Hi|assistant:"), ("none", "user:Hi|assistant:<think></think>")],
)
def test_effort_reaches_the_template(agent, effort, prompt):
    ask(agent, tools=[], reasoning_effort=effort)
    assert agent.prompt == prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": function("other")}, "tool_choice"),
        ({"tool_choice": {}}, "tool_choice"),
        ({"tool_choice": {"function": {}}}, "tool_choice.function.name"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [function("")]}, "tools[0].function.name"),
        ({"tools": [function("f", parameters={"not": {}}, strict=True)]}, "tools"),
    ],
)
def test_refusals(agent, fields, param):
    assert agent.refusal(CHAT, {"messages": HI, "tools": TOOLS} | fields)["error"]["param"] == param


def nested(levels):
    return json.loads('{"a": ' * levels + "1" + "}" * levels)


def past(arguments):
    return [{"role": "assistant", "tool_calls": [function("f", arguments=arguments) | {"id": "1"}]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [function("f", parameters=nested(65))]}, "tools[0].function.parameters"),
        ({"messages": past(nested(65))}, "messages[0].tool_calls[0].function.arguments"),
        ({"documents": [nested(65)]}, "documents[0]"),
        ({"chat_template_kwargs": nested(65)}, "chat_template_kwargs"),
    ],
)
def test_json_for_the_template_has_a_limited_depth(agent, fields, param):
    error = agent.refusal(CHAT, {"messages": HI} | fields)["error"]
    assert error["param"] == param and "64 levels" in error["message"]


@pytest.mark.parametrize("levels", [64, 65])
def test_arguments_that_are_nested_too_deeply_reach_the_template_as_text(agent, levels):
    ask(agent, messages=past(json.dumps(nested(levels))), max_tokens=1)
    assert ("invalid_json" in agent.prompt) == (levels > 64)


def render(folder, chat, **settings):
    return ChatRenderer(folder, Tokenizer(folder), Settings(model="", **settings)).render(chat)


CALLED = [
    *HI,
    {"role": "assistant", "content": "", "tool_calls": [past_call("call_1", "now", "")]},
    {"role": "tool", "content": "noon", "tool_call_id": "call_1"},
]
NOW = choose_tools([Tool("now")], "auto")


def test_a_model_without_a_call_format_reads_of_tools_in_plain_text(folder):
    prompt = render(folder, Chat(CALLED, tools=NOW))
    assert prompt.startswith('<|im_start|>system\nYou can call these functions:\n{"name": "now"')
    assert 'assistant\n{"name": "now", "arguments": {}}<|im_end|>' in prompt
    assert "user\nThe function returned: noon" in prompt


def test_tools_take_their_own_template_and_ids_that_it_accepts(folder):
    ids = "{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    sources = {"default": "plain", "tool_use": "{# tools [TOOL_CALLS] #}" + ids}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    assert render(folder, Chat(CALLED)) == "plain"
    call, result = render(folder, Chat(CALLED, tools=NOW)).split()
    assert call == result and len(call) == 9 and call.isalnum()


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("<think>\n\n", "<think>\n</think>\n\n"),
        (
            "{# " + FAMILIES["harmony"].template + " #}<|start|>assistant",
            "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant",
        ),
    ],
)
def test_reasoning_is_turned_off_where_the_template_has_no_switch(folder, template, ending):
    assert render(folder, Chat(HI, effort=False), chat_template=template) == ending


def test_a_parser_must_exist_and_its_template_must_show_tools(folder):
    with pytest.raises(StartupError, match="no parser 'other'"):
        render(folder, Chat(HI), tool_call_parser="other")
    with pytest.raises(ApiError, match="no place for them"):
        render(folder, Chat(HI, tools=NOW), tool_call_parser="hermes")


def test_the_flags_for_chats(folder):
    update_json(folder / "generation_config.json", temperature=0.6, eos_token_id=[0])
    flags = ["--chat-template", "<think>{{ a }}</think>{{ b }}", "--generation-config", "vllm"]
    flags += ["--default-chat-template-kwargs", '{"a": " one", "b": " two"}']
    with Server(folder, *flags, "--served-model-name", "first", "second") as server:
        assert [model.id for model in server.client.models.list()] == ["first", "second"]
        body = {"model": "second", "messages": HI, "chat_template_kwargs": {"b": " three"}}
        reply = server.http.post(CHAT, json=body).json()
        [request] = server.received("Request")
    message = reply["choices"][0]["message"]
    assert (reply["model"], message["reasoning"], message["content"][:6]) == (
        "first",
        " one",
        " three",
    )
    assert (request["sampling"]["temperature"], set(request["stop_tokens"])) == (1, {0, 2})
