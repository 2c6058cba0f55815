"""Reasoning and tool calls in a model's reply, whatever the API dialect.

For each model, `recognise` finds its `ReplyFormat`. For each request, `Terms` say what may be
written and `reply_grammar` enforces them. For each choice, a `ReplyParser` makes the `Piece`s.
"""

from redshard_router.text.replies.formats import (
    REASONING_PARSERS,
    TOOL_PARSERS,
    ReplyFormat,
    recognise,
)
from redshard_router.text.replies.grammars import Unwritable, reply_grammar
from redshard_router.text.replies.parser import ReplyParser
from redshard_router.text.replies.stream import Piece
from redshard_router.text.replies.terms import Terms, phase_after, without_reasoning
from redshard_router.text.replies.tools import Tool, describe_tools

__all__ = [
    "REASONING_PARSERS",
    "TOOL_PARSERS",
    "Piece",
    "ReplyFormat",
    "ReplyParser",
    "Terms",
    "Tool",
    "Unwritable",
    "describe_tools",
    "phase_after",
    "recognise",
    "reply_grammar",
    "without_reasoning",
]
