"""The body of /v1/responses, and its translation to a `GenerationRequest`."""

from functools import cached_property
from itertools import islice
from typing import Literal

from msgspec.structs import replace

from redshard_router.api import fields
from redshard_router.api.body import GenerationBody
from redshard_router.api.openai_responses.items import Item, as_messages
from redshard_router.api.openai_responses.tools import (
    Function,
    ToolChoice,
    ToolDefinition,
    full_name,
    functions_of,
)
from redshard_router.api.tools import MAX_TOOLS, ToolList, ToolMode, choose_tools, require_tool
from redshard_router.api.types import ApiError, Chat, GenerationRequest, ToolUse
from redshard_router.api.unsupported import ONE_PLAIN_CHOICE, Neutral, refuse_unsupported
from redshard_router.text.conversations import Message

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_UNSUPPORTED: Neutral = {"context_management": ([],), "truncation": ("disabled",), "moderation": ()}


class Reasoning(fields.Schema):
    effort: fields.Effort | None = None
    mode: Literal["standard"] | None = None


class TextConfig(fields.Schema):
    format: fields.OutputFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(GenerationBody, fields.TemplateFields):
    input: str | fields.Turns[Item]
    instructions: str | None = None
    max_output_tokens: fields.TokenCount | None = None
    tools: ToolList[ToolDefinition] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: fields.Items[str] | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @cached_property
    def functions(self) -> list[Function]:
        items = [] if isinstance(self.input, str) else self.input
        added = [tool for item in items for tool in item.tools or ()]
        # One too many is enough for the request to be refused.
        return list(islice(functions_of([*(self.tools or ()), *added]), MAX_TOOLS + 1))

    def translate(self) -> GenerationRequest:
        extra = self.model_extra or {}
        for name in _STATEFUL:
            if extra.get(name):
                raise ApiError(400, "this server stores nothing; send the whole conversation", name)
        refuse_unsupported(extra, ONE_PLAIN_CHOICE | _UNSUPPORTED)
        if "message.output_text.logprobs" in (self.include or ()):
            raise ApiError(400, "only completions and chat completions give logprobs", "include")
        effort = self.reasoning.effort if self.reasoning else None
        chat = Chat(
            self._messages(), variables=self.variables(), tools=self._tool_use(), effort=effort
        )
        asked = self._translate([chat])
        # It is an upper bound, so it is cut to fit the context.
        names = {**asked.field_names, "messages": "input"}
        return replace(asked, default_max_tokens=self.max_output_tokens, field_names=names)

    def _messages(self) -> list[Message]:
        given = self.input
        said = (
            [{"role": "user", "content": given}] if isinstance(given, str) else as_messages(given)
        )
        if not said:
            raise ApiError(400, "it holds no message", "input")
        instructed = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*instructed, *said]

    def _tool_use(self) -> ToolUse | None:
        tools = [function.tool for function in self.functions]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if not isinstance(choice, ToolChoice):
            return choose_tools(tools, choice, parallel=parallel)
        if choice.type != "allowed_tools":
            return require_tool(tools, full_name(choice.namespace, choice.name))
        names = [full_name(tool.namespace, tool.name) for tool in choice.tools or ()]
        return choose_tools(tools, choice.mode, only=names, parallel=parallel)

    def _formats(self) -> dict[str, fields.OutputFormat | None]:
        return super()._formats() | {"text.format": self.text.format if self.text else None}
