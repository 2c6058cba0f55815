"""Input items, and their translation to messages."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from redshard_router.api.fields import Items, Variant
from redshard_router.api.openai_responses.tools import INPUT, ToolDefinition, full_name
from redshard_router.api.tools import ToolList, past_call
from redshard_router.text.conversations import Message, message_of, paragraphs

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text")


class Part(Variant):
    needs: ClassVar = dict.fromkeys(_TEXTS, ("text",)) | {"refusal": ("refusal",)}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class Item(Variant):
    needs: ClassVar = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name", "arguments"),
        "custom_tool_call": ("call_id", "name", "input"),
        "additional_tools": ("tools",),
    } | dict.fromkeys(_OUTPUTS, ("call_id", "output"))

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | Items[Part] = ""
    tools: ToolList[ToolDefinition] | None = None

    def call(self) -> Message:
        is_custom = self.type == "custom_tool_call"
        arguments = {INPUT: self.input} if is_custom else self.arguments
        return past_call(self.call_id, full_name(self.namespace, self.name), arguments)


def as_messages(items: Iterable[Item]) -> list[Message]:
    """The assistant's reasoning, text and calls are separate items, and one message."""
    messages: list[Message] = []
    turn: list[Item] = []
    for item in items:
        if item.type in _OUTPUTS:
            message = {"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id}
        elif item.type == "message" and item.role != "assistant":
            message = {"role": item.role, "content": _text(item.content)}
        else:
            turn += [item] if item.type != "additional_tools" else []
            continue
        messages += [*_assistant(turn), message]
        turn = []
    return messages + _assistant(turn)


def _assistant(turn: Sequence[Item]) -> list[Message]:
    thoughts = (_text(i.content or i.summary) for i in turn if i.type == "reasoning")
    message = message_of(
        "assistant",
        paragraphs(_text(item.content) for item in turn if item.type == "message"),
        reasoning_content=paragraphs(thoughts),
        tool_calls=[item.call() for item in turn if item.type in _CALLS],
    )
    return [message] if turn else []


def _text(content: str | Sequence[Part] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content or ())
