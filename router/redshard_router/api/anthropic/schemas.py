"""Anthropic's request bodies, and their translation to a `GenerationRequest`."""

from typing import Literal

from msgspec.structs import replace

from redshard_router.api import fields
from redshard_router.api.anthropic.conversation import Conversation
from redshard_router.api.body import GenerationBody
from redshard_router.api.types import GenerationRequest
from redshard_router.api.unsupported import ONE_PLAIN_CHOICE, Neutral, refuse_unsupported

_UNSUPPORTED: Neutral = {"container": (), "mcp_servers": ([],), "compaction": (), "thread": ()}


class ContextEdit(fields.Schema):
    """Claude Code always sends the one edit that asks for nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(fields.Schema):
    edits: fields.Items[ContextEdit] | None = None


class CountBody(Conversation):
    model: str | None = None


class MessagesBody(GenerationBody, Conversation):
    max_tokens: fields.Count
    stop_sequences: fields.Stops | None = None
    output_format: fields.OutputFormat | None = None
    context_management: ContextManagement | None = None

    def translate(self) -> GenerationRequest:
        refuse_unsupported(self.model_extra or {}, ONE_PLAIN_CHOICE | _UNSUPPORTED)
        asked = self._translate([self.chat()])
        # Agents ask for as much as any model could write, so the limit is cut to fit the context.
        return replace(
            asked,
            max_tokens=None if asked.max_tokens else 0,
            default_max_tokens=asked.max_tokens,
            stop=[*asked.stop, *(self.stop_sequences or ())],
        )

    def _formats(self) -> dict[str, fields.OutputFormat | None]:
        configured = self.output_config.format if self.output_config else None
        own = {"output_format": self.output_format, "output_config.format": configured}
        return super()._formats() | own
