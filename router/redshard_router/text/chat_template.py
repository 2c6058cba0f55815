"""A conversation to prompt text, through the checkpoint's Jinja template."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from redshard_router.settings import StartupError
from redshard_router.text.conversations import Message
from redshard_router.text.files import read_text
from redshard_router.text.habits import Habits
from redshard_router.text.tokenizer import Tokenizer

Ending = Literal["new turn", "closed", "open"]
"""A prompt begins the assistant's turn, stops after the last message, or stops inside it."""

_MARK = "REDSHARD_END_OF_MESSAGE"


class TemplateRefusal(Exception):
    """The template cannot render this conversation."""


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._template = _environment().from_string(source, globals=dict(named_tokens))
        self.habits = Habits(source, self._attempt)

    def render(
        self,
        messages: Sequence[Message],
        ending: Ending = "new turn",
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, special tokens included. `variables` are such as `tools` and `documents`."""
        if ending == "open":
            return self._render_open(messages, variables)
        adapted = self.habits.fit(messages)
        return self._render(
            adapted, {**(variables or {}), "add_generation_prompt": ending == "new turn"}
        )

    def _render_open(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> str:
        # The space after the mark shows whether the template trims a message's end.
        *earlier, last = messages
        marked = {**last, "content": f"{last['content']}{_MARK} "}
        text, mark, rest = self.render([*earlier, marked], "closed", variables).rpartition(_MARK)
        if not mark:
            raise TemplateRefusal("it leaves out the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(
                {"tools": None, "documents": None, **variables, "messages": messages}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusal(str(error)) from error

    def _attempt(self, messages: Sequence[Message], **variables: object) -> str | None:
        with suppress(TemplateRefusal):
            return self._render(messages, {"add_generation_prompt": True, **variables})
        return None


def load_chat_template(
    folder: Path, tokenizer: Tokenizer, given: str | None = None, name: str = "default"
) -> ChatTemplate | None:
    """The given source, or the checkpoint's template of that name, or else its default one."""
    paths = [folder / "additional_chat_templates" / f"{name}.jinja", folder / "chat_template.jinja"]
    in_files = (read_text(path) for path in paths if os.path.lexists(path))
    source = given or next(in_files, tokenizer.config.get("chat_template"))
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        source = named.get(name, named.get("default"))
    if source is None:
        return None
    try:
        return ChatTemplate(source, tokenizer.named_tokens)
    except jinja2.TemplateSyntaxError as error:
        where = "given by --chat-template" if given else f"in {folder}"
        raise StartupError(
            f"the chat template {where} is invalid at line {error.lineno}: {error.message}"
        ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        tag = next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=tag.lineno)


def _environment() -> jinja2.Environment:
    """A sandbox with the settings and helpers that templates on the hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
