"""The Responses API's tools, as the plain functions that a model knows."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal

from msgspec import Struct

from redshard_router.api.fields import JsonObject, Schema, Variant
from redshard_router.api.requests import MAX_REPEATED_CHARACTERS
from redshard_router.api.tools import MAX_TOOLS, ToolList, ToolName
from redshard_router.api.types import ApiError
from redshard_router.text.conversations import paragraphs
from redshard_router.text.replies import Tool

INPUT = "input"
"""A custom tool takes free text. To the model it is a function with this one parameter."""

_MAX_GROUP_DESCRIPTION = MAX_REPEATED_CHARACTERS // MAX_TOOLS
_TEXT_PARAMETER = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class Function(Struct, frozen=True):
    """A tool as the model sees it, and how a call to it is told to the client."""

    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


class InputFormat(Schema):
    syntax: str | None = None
    definition: str | None = None


class ToolDefinition(Variant):
    needs: ClassVar = {"function": ("name",), "custom": ("name",), "namespace": ("name", "tools")}

    name: ToolName = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "ToolList[ToolDefinition] | None" = None
    external_web_access: bool | None = None

    def function(self, group: "ToolDefinition | None") -> Function:
        namespace, is_custom = group.name if group else None, self.type == "custom"
        notes = [self.description or "", (group and group.description) or ""]
        if self.format and self.format.definition:
            notes.append(
                f"The input follows this {self.format.syntax} grammar:\n{self.format.definition}"
            )
        parameters = _TEXT_PARAMETER if is_custom else self.parameters
        tool = Tool(
            full_name(namespace, self.name), parameters, paragraphs(notes), bool(self.strict)
        )
        return Function(tool, self.name, namespace, is_custom)


class ToolReference(Schema):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolChoice(Variant):
    needs: ClassVar = {
        "function": ("name",),
        "custom": ("name",),
        "allowed_tools": ("mode", "tools"),
    }

    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "required"
    tools: ToolList[ToolReference] | None = None


def functions_of(
    definitions: Iterable[ToolDefinition], group: ToolDefinition | None = None
) -> Iterator[Function]:
    for definition in definitions:
        if definition.type in ("function", "custom"):
            yield definition.function(group)
        elif definition.type == "namespace" and group is None:
            # Each of its tools gets a copy.
            if len(definition.description or "") > _MAX_GROUP_DESCRIPTION:
                why = f"a namespace's description has at most {_MAX_GROUP_DESCRIPTION} characters"
                raise ApiError(400, why, "tools")
            yield from functions_of(definition.tools or (), definition)
        # Codex always offers a search of the server's own cache of pages, and ours holds none.
        elif not (definition.type == "web_search" and definition.external_web_access is False):
            message = f"this server runs no tools, so it cannot offer {definition.type[:64]!r}"
            raise ApiError(400, message, "tools")


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
