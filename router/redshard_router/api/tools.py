"""The tools that a request offers, and what it lets the model do with them."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from redshard_router.api.types import ApiError, ToolUse
from redshard_router.text.conversations import Message
from redshard_router.text.replies import Tool

MAX_TOOLS = 1024

_Item = TypeVar("_Item")
ToolList = Annotated[list[_Item], Field(max_length=MAX_TOOLS, fail_fast=True)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
ToolMode = Literal["none", "auto", "required"]


def choose_tools(
    tools: Sequence[Tool],
    mode: ToolMode | None,
    *,
    only: Collection[str] | None = None,
    parallel: bool | None = None,
) -> ToolUse | None:
    """`only` narrows what may be called. The prompt lists all, so its prefix stays cached.

    A silent request lets the model choose, and make several calls.
    """
    counts = Counter(tool.name for tool in tools)
    if len(tools) > MAX_TOOLS:
        raise ApiError(400, f"a request has at most {MAX_TOOLS} tools", "tools")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ApiError(400, f"several are named {repeated[0]!r}", "tools")
    if unknown := [name for name in only or () if name not in counts]:
        raise ApiError(400, f"no tool is named {unknown[0]!r}", "tool_choice")
    allowed = [tool for tool in tools if only is None or tool.name in only]
    if mode == "required" and not allowed:
        raise ApiError(400, "it requires a call, but there is no tool to call", "tool_choice")
    if mode == "none" or not allowed:
        return None
    return ToolUse(tools, allowed, required=mode == "required", parallel=parallel is not False)


def require_tool(tools: Sequence[Tool], name: str) -> ToolUse | None:
    """Naming a tool asks for exactly one call."""
    return choose_tools(tools, "required", only=[name], parallel=False)


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    """An entry of a message's `tool_calls`."""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
