"""Reading Harmony, where a reply is messages of the form `header<|message|>text<|end|>`."""

import re

from redshard_router.text.replies.formats import BARE_NAME, HARMONY, HARMONY_ENDS
from redshard_router.text.replies.json_calls import pass_json
from redshard_router.text.replies.stream import Reader, Stream
from redshard_router.text.replies.terms import Terms

_RECIPIENT = re.compile(rf"\bto=(functions\.)?({BARE_NAME.pattern})")
_ENDS_BUT_START = tuple(end for end in HARMONY_ENDS if end != "<|start|>")


def read_harmony(stream: Stream, terms: Terms) -> Reader[None]:
    if terms.phase != "fresh":
        yield from _read_text(stream, terms, reasoning=terms.phase == "reasoning")
    while not stream.exhausted:
        if (yield from stream.accept(*_ENDS_BUT_START)):
            stream.drop()
        else:
            yield from _read_message(stream, terms)


def _read_message(stream: Stream, terms: Terms) -> Reader[None]:
    yield from stream.spaces()
    if not (yield from stream.peek("to=", *HARMONY.markers)):
        if not stream.exhausted:
            stream.spill()
        yield from _read_text(stream, terms, reasoning=False)
        return
    header = yield from stream.read("<|message|>", *_ENDS_BUT_START)
    finished = yield from stream.accept("<|message|>")
    recipient = _RECIPIENT.search(header)
    if not finished and not _is_framing(header):
        stream.spill()
    elif recipient and terms.tools and (recipient[1] or recipient[2] in terms.tools):
        stream.call(recipient[2])
        yield from _read_arguments(stream)
    else:
        stream.drop()
        yield from _read_text(stream, terms, reasoning="<|channel|>analysis" in header)


def _is_framing(header: str) -> bool:
    """Whether an unfinished header has none of the model's own words."""
    words = re.split(r"<\|\w+\|>|\s", header)
    return all(w in ("", "assistant", "analysis", "commentary", "final") for w in words)


def _read_text(stream: Stream, terms: Terms, *, reasoning: bool) -> Reader[str]:
    if reasoning:
        return stream.until(stream.reasoning, *HARMONY_ENDS)
    # An answer that follows a grammar runs to the end, even if it spells out a marker.
    return stream.until(stream.content, *(HARMONY_ENDS if terms.answer is None else ()))


def _read_arguments(stream: Stream) -> Reader[None]:
    yield from stream.spaces()
    stream.drop()
    first = yield from stream.peek("{", *HARMONY_ENDS)
    if first == "{":
        yield from pass_json(stream, stream.arguments, HARMONY_ENDS)
    elif first or stream.exhausted:
        stream.arguments("{}")
    yield from stream.until(stream.arguments, *HARMONY_ENDS)
