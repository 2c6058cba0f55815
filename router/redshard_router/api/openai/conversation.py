"""The fields that describe a conversation, and their translation to a `Chat`."""

from typing import Literal

from pydantic import AliasChoices, Field

from redshard_router.api.fields import Effort, Items, JsonObject, Schema, TemplateFields, Turns
from redshard_router.api.tools import ToolList, ToolName, choose_tools, past_call, require_tool
from redshard_router.api.types import ApiError, Chat, ToolUse
from redshard_router.text.chat_template import Ending
from redshard_router.text.conversations import Message, message_of
from redshard_router.text.replies import Tool


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Function(Schema):
    name: str
    arguments: JsonObject | str = ""


class ToolCall(Schema):
    id: str
    type: Literal["function"] = "function"
    function: Function

    def translate(self) -> Message:
        return past_call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: None = None

    def translate(self) -> Message:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return message_of(
            self.role,
            text,
            name=self.name,
            tool_calls=[call.translate() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
            reasoning_content=self.reasoning_content or self.reasoning,
        )


class FunctionDefinition(Schema):
    name: ToolName
    description: str | None = None
    # TGI's own name for them is the second.
    parameters: JsonObject | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "arguments")
    )
    strict: bool | None = None

    def translate(self) -> Tool:
        return Tool(self.name, self.parameters, self.description or "", bool(self.strict))


class FunctionTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: ToolList[FunctionTool]


class ToolChoice(Schema):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionDefinition | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(TemplateFields):
    messages: Turns[ChatMessage]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    documents: Items[JsonObject] | None = None
    tools: ToolList[FunctionTool] | None = None
    tool_choice: ToolName | ToolChoice | None = None
    """A mode or, as TGI allows, the name of a tool."""
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None

    def chat(self) -> Chat:
        return Chat(
            [message.translate() for message in self.messages],
            self._ending(),
            self.variables() | ({"documents": self.documents} if self.documents else {}),
            bool(self.add_special_tokens),
            self._tool_use(),
            effort=self.reasoning_effort,
        )

    def _tool_use(self) -> ToolUse | None:
        tools = [tool.function.translate() for tool in self.tools or ()]
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case None | "none" | "auto" | "required" as mode:
                return choose_tools(tools, mode, parallel=parallel)
            case ToolChoice(allowed_tools=AllowedTools() as allowed):
                names = [tool.function.name for tool in allowed.tools]
                return choose_tools(tools, allowed.mode, only=names, parallel=parallel)
            case str(name) | ToolChoice(function=FunctionDefinition(name=name)):
                return require_tool(tools, name)
        raise ApiError(400, "it needs function or allowed_tools", "tool_choice")

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new turn"
        if self.add_generation_prompt:
            message = "it cannot be combined with add_generation_prompt"
            raise ApiError(400, message, "continue_final_message")
        return "open"
