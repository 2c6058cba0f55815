"""Anthropic's turns and their blocks, which may define tools, as plain messages."""

import json
from collections.abc import Iterator
from typing import ClassVar, Literal

from redshard_router.api.anthropic.signatures import hidden_in
from redshard_router.api.fields import Items, JsonObject, Schema, Variant
from redshard_router.api.tools import ToolName, past_call
from redshard_router.api.types import ApiError
from redshard_router.text.conversations import Message, message_of, paragraphs
from redshard_router.text.replies import Tool

_ROLE_OF = {
    "thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}


class ToolDefinition(Schema):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: Items[JsonObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def translate(self) -> Tool:
        examples = [f"Example input: {json.dumps(each)}" for each in self.input_examples or ()]
        description = paragraphs([self.description or "", *examples])
        return Tool(self.name, self.input_schema, description, bool(self.strict))


class ToolChange(Variant):
    needs: ClassVar = {"tool_reference": ("name",), "tool_definition": ("definition",)}

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: ToolDefinition | None = None


class ResultPart(Variant):
    needs: ClassVar = {"text": ("text",), "tool_reference": ("tool_name",)}

    type: Literal["text", "tool_reference"]
    text: str = ""
    tool_name: str = ""

    def translate(self) -> str:
        return self.text if self.type == "text" else f"The tool {self.tool_name} is now loaded."


class Block(Variant):
    needs: ClassVar = {
        "text": ("text",),
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
        "tool_addition": ("tool",),
        "tool_removal": ("tool",),
    }

    type: Literal[
        "text",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
    ]
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: JsonObject | None = None
    tool_use_id: str = ""
    content: str | Items[ResultPart] | None = None
    is_error: bool | None = None
    tool: ToolChange | None = None

    def result(self) -> Message:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(p.translate() for p in content)
        text = f"Error: {text}" if self.is_error else text
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}

    def reasoning(self) -> str:
        try:
            return self.thinking or hidden_in(self.signature or "")
        except ValueError as error:
            raise ApiError(400, "a thinking block's signature is damaged", "messages") from error


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] = ""
    clear_at: Literal["next_user_message", "never"] | None = None

    def blocks(self, *types: str) -> list[Block]:
        return [] if isinstance(self.content, str) else [b for b in self.content if b.type in types]

    def translate(self) -> Iterator[Message]:
        """Each tool result is a message of its own, and they come before the user's words."""
        for block in self.blocks(*_ROLE_OF):
            if (role := _ROLE_OF[block.type]) != self.role:
                raise ApiError(400, f"a {block.type} block needs the role {role}", "messages")
        results = [block.result() for block in self.blocks("tool_result")]
        yield from results
        texts = [b.text for b in self.blocks("text")]
        text = self.content if isinstance(self.content, str) else "\n".join(texts)
        reasoning = paragraphs(b.reasoning() for b in self.blocks("thinking"))
        calls = [past_call(b.id, b.name, b.input or {}) for b in self.blocks("tool_use")]
        if text or not (results or self.role == "system"):
            yield message_of(self.role, text, reasoning_content=reasoning, tool_calls=calls)
