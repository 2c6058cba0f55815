"""A chat to the prompt that the model reads, and to the terms on which it replies."""

from pathlib import Path
from typing import Any

from redshard_router.api.types import ApiError, Chat
from redshard_router.settings import Settings
from redshard_router.text.chat_template import ChatTemplate, TemplateRefusal, load_chat_template
from redshard_router.text.conversations import Message, with_calls_as_text, with_instructions
from redshard_router.text.replies import (
    Terms,
    Tool,
    describe_tools,
    phase_after,
    recognise,
    without_reasoning,
)
from redshard_router.text.tokenizer import Tokenizer

_NO_EFFORT = (False, "none")


class ChatRenderer:
    def __init__(self, folder: Path, tokenizer: Tokenizer, settings: Settings) -> None:
        given = settings.chat_template
        self._template = load_chat_template(folder, tokenizer, given)
        self._tool_template = load_chat_template(folder, tokenizer, given, "tool_use")
        self._variables = settings.default_chat_template_kwargs or {}
        self.form = recognise(
            self._tool_template.source if self._tool_template else "",
            tokenizer.added_tokens,
            tool_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
        )

    def render(self, chat: Chat) -> str:
        """This blocks."""
        template = self._tool_template if chat.tools else self._template
        if template is None:
            raise ApiError(400, "this model has no chat template; send a completion", "messages")
        variables = {**self._variables, **_about_reasoning(chat, template), **chat.variables}
        if self.form.knows_tools:
            messages = [self._with_template_ids(message) for message in chat.messages]
            if chat.tools:
                if "tools" not in template.source:
                    raise ApiError(400, "the chat template has no place for them", "tools")
                variables["tools"] = [_as_function(tool) for tool in chat.tools.offered]
        else:
            messages = with_calls_as_text(chat.messages)
            if chat.tools:
                messages = with_instructions(messages, describe_tools(chat.tools.allowed))
        try:
            prompt = template.render(messages, chat.ending, variables)
        except TemplateRefusal as error:
            raise ApiError(400, f"the chat template refused them: {error}", "messages") from error
        if chat.effort in _NO_EFFORT and chat.ending == "new turn":
            return without_reasoning(self.form, prompt)
        return prompt

    def is_parsed(self, chat: Chat) -> bool:
        """Whether its reply can hold anything but content."""
        return chat.tools is not None or self.form.think is not None

    def terms(self, chat: Chat, prompt: str, answer: str | None) -> Terms:
        """`prompt` is the rendered chat, and `answer` a grammar for the content."""
        continued = chat.messages[-1]["content"] if chat.ending == "open" else ""
        phase = phase_after(self.form, prompt, continued)
        if (tools := chat.tools) is None:
            return Terms(self.form, phase, answer=answer)
        return Terms(
            self.form,
            phase,
            {tool.name: tool for tool in tools.allowed},
            required=tools.required,
            # A template that writes one call a turn could not be sent a second one back.
            parallel=tools.parallel and self.form.calls.between is not None,
            answer=None if tools.required else answer,
        )

    def _with_template_ids(self, message: Message) -> Message:
        adapted, fit = dict(message), self.form.template_id
        if "tool_call_id" in message:
            adapted["tool_call_id"] = fit(message["tool_call_id"])
        if "tool_calls" in message:
            adapted["tool_calls"] = [{**c, "id": fit(c["id"])} for c in message["tool_calls"]]
        return adapted


def _about_reasoning(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    if chat.effort is None:
        return {}
    if isinstance(chat.effort, bool) or chat.effort in _NO_EFFORT:
        return {"enable_thinking": chat.effort is True}
    return {
        "enable_thinking": True,
        "reasoning_effort": template.habits.nearest_effort(chat.effort),
    }


def _as_function(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
