"""The fields that describe a conversation, and their translation to a `Chat`."""

from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from redshard_router.api.anthropic.turns import ToolDefinition, Turn
from redshard_router.api.fields import (
    Effort,
    Items,
    OutputFormat,
    Schema,
    TemplateFields,
    Turns,
    Variant,
)
from redshard_router.api.tools import ToolList, ToolMode, choose_tools, require_tool
from redshard_router.api.types import ApiError, Chat, ToolUse
from redshard_router.text.chat_template import Ending
from redshard_router.text.conversations import Message, paragraphs
from redshard_router.text.replies import Tool

# Claude Code opens its system prompt with this note for Anthropic's accounts. It is not for the
# model, and it varies, which would keep all that follows out of the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class ToolChoice(Variant):
    needs: ClassVar = {"tool": ("name",)}

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class TextBlock(Schema):
    type: Literal["text"]
    text: str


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
