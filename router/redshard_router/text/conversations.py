"""Rewriting a conversation for a template that would drop or refuse a part of it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

Message = Mapping[str, Any]
"""As OpenAI shapes it, with `content` as one string and tool arguments as JSON text."""

MAX_DEPTH = 64
"""Of the JSON that a template is given. Indenting it takes room in proportion to its depth."""

_INSTRUCTING = ("system", "developer")


def message_of(role: str, content: str, **optional: object) -> Message:
    """Empty fields are left out, since templates ask only whether they are defined."""
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


def parse_arguments(text: str) -> dict[str, Any]:
    """A model can write broken arguments, and the conversation must be able to go on."""
    try:
        return shallow(msgspec.json.decode(text or "{}", type=dict[str, Any]))
    except (ValueError, RecursionError):
        return {"invalid_json": text}


def shallow(document: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [v for values in inner for v in values if type(v) in (dict, list)]):
            return document
    raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    """The text joins the system message, or becomes it."""
    if messages and messages[0]["role"] in _INSTRUCTING:
        return [_joined([messages[0], {"content": text}]), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Leading instructions are joined. Later ones keep their place, as the user's words."""
    instructs = [message["role"] in _INSTRUCTING for message in messages]
    leading = [*instructs, False].index(False)
    rest = with_no_system_message(messages[leading:])
    return [_joined(messages[:leading]), *rest] if leading else rest


def with_no_system_message(messages: Sequence[Message]) -> list[Message]:
    return [{**m, "role": "user"} if m["role"] in _INSTRUCTING else m for m in messages]


def with_alternating_turns(messages: Sequence[Message]) -> list[Message]:
    """A user's message joins any user's message or tool result that it follows."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == "user" and runs[-1][0]["role"] in ("user", "tool"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls are written as `describe_tools` asks for them, and results come from the user."""
    return [_as_text(message) for message in messages]


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {message['content']}"}
    if "tool_calls" not in message:
        return message
    calls = [
        json.dumps({"name": f["name"], "arguments": parse_arguments(f["arguments"])})
        for f in (call["function"] for call in message["tool_calls"])
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": paragraphs([message["content"], *calls])}


def _joined(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": paragraphs(message["content"] for message in messages)}
