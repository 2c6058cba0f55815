"""Anthropic's messages and tools, and their translation to a `Chat`."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from redshard_router.api.anthropic.signatures import hidden_in
from redshard_router.api.fields import (
    Effort,
    Items,
    JsonObject,
    OutputFormat,
    Schema,
    TemplateFields,
    Turns,
    Variant,
)
from redshard_router.api.tools import (
    ToolList,
    ToolMode,
    ToolName,
    choose_tools,
    past_call,
    require_tool,
)
from redshard_router.api.types import ApiError, Chat, ToolUse
from redshard_router.text.chat_template import Ending
from redshard_router.text.conversations import Message, paragraphs
from redshard_router.text.replies import Tool

# Claude Code opens its system prompt with this note for Anthropic's accounts. It is not for the
# model, and it varies, which would keep all that follows out of the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"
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


class ToolChoice(Variant):
    needs: ClassVar = {"tool": ("name",)}

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ToolChange(Variant):
    needs: ClassVar = {"tool_reference": ("name",), "tool_definition": ("definition",)}

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: ToolDefinition | None = None


class TextBlock(Schema):
    type: Literal["text"]
    text: str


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
        optional = {
            "reasoning_content": paragraphs(b.reasoning() for b in self.blocks("thinking")),
            "tool_calls": [past_call(b.id, b.name, b.input or {}) for b in self.blocks("tool_use")],
        }
        if text or not (results or self.role == "system"):
            yield {"role": self.role, "content": text} | {k: v for k, v in optional.items() if v}


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=1)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputConfig(Schema):
    model_config = ConfigDict(extra="forbid")

    effort: Effort | None = None
    format: OutputFormat | None = None


class Conversation(TemplateFields):
    messages: Turns[Turn]
    system: str | Items[TextBlock] | None = None
    tools: ToolList[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def chat(self) -> Chat:
        system = self.system or ""
        if not isinstance(system, str):
            system = paragraphs(b.text for b in system if not b.text.startswith(_BILLING_NOTE))
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        latest = max(
            (at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0
        )
        for at, turn in enumerate(self.messages):
            if turn.clear_at != "next_user_message" or at >= latest:
                messages += turn.translate()
        if not messages:
            raise ApiError(400, "they are all empty", "messages")
        # A last turn of the assistant's is the start of the reply.
        ending: Ending = "open" if messages[-1]["role"] == "assistant" else "new turn"
        return Chat(
            messages, ending, self.variables(), tools=self._tool_use(), effort=self._effort()
        )

    def _effort(self) -> str | bool | None:
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        effort = self.output_config.effort if self.output_config else None
        return False if thinks is False else effort or thinks

    def _tool_use(self) -> ToolUse | None:
        choice = self.tool_choice or ToolChoice(type="auto")
        tools = self._loaded(choice.name)
        if choice.type == "tool":
            return require_tool(tools, choice.name)
        mode: ToolMode = "required" if choice.type == "any" else choice.type
        return choose_tools(tools, mode, parallel=not choice.disable_parallel_tool_use)

    def _loaded(self, chosen: str) -> list[Tool]:
        """A deferred tool is left out until the conversation refers to it."""
        tools = list(self.tools or ())
        loaded = {tool.name for tool in tools if not tool.defer_loading} | {chosen}
        defined: dict[str, ToolDefinition] = {}
        for turn in self.messages:
            for block in turn.blocks("tool_result", "tool_addition", "tool_removal"):
                if isinstance(block.content, list):
                    loaded.update(part.tool_name for part in block.content)
                if change := block.tool:
                    name = change.definition.name if change.definition else change.name
                    defined |= {name: change.definition} if change.definition else {}
                    (loaded.discard if block.type == "tool_removal" else loaded.add)(name)
        tools = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
        return [tool.translate() for tool in tools if tool.name in loaded]
