"""Reading a reply that is reasoning in tags, then content with calls set off by markers."""

from redshard_router.text.replies.formats import QWEN_XML, ThinkFormat
from redshard_router.text.replies.json_calls import read_named, read_objects
from redshard_router.text.replies.stream import Malformed, Reader, Stream
from redshard_router.text.replies.terms import Phase, Terms
from redshard_router.text.replies.xml_calls import FUNCTION, read_function


def read_tagged(stream: Stream, terms: Terms) -> Reader[None]:
    calls, think = terms.form.calls, terms.form.think
    if think and terms.phase != "answer":
        yield from _read_reasoning(stream, think, terms.phase)

    openers = [calls.opener] if terms.tools and calls.opener else []
    if openers and calls == QWEN_XML:
        openers.append(FUNCTION)  # These models sometimes leave out the outer tag.
    # An answer that follows a grammar is content to its end, whatever it spells.
    free = terms.answer is None
    at_start = [*openers, "{"] if terms.tools and calls.bare and free else openers
    in_text = [gap + opener for opener in openers for gap in ("", "\n", "\n\n") if free]

    while True:
        yield from stream.spaces()
        if stream.calls and stream.exhausted:
            return
        if not (yield from stream.peek(*at_start)):
            stream.spill()
            if not (yield from stream.until(stream.content, *in_text)):
                return
        at_start = openers
        try:
            yield from _read_calls(stream, terms)
        except Malformed:
            stream.spill()


def _read_reasoning(stream: Stream, think: ThinkFormat, phase: Phase) -> Reader[None]:
    if phase == "fresh":
        yield from stream.spaces()
        if not (yield from stream.accept(think.opener)):
            return
        yield from stream.accept("\n")
    stream.skip((yield from stream.until(stream.reasoning, "\n" + think.closer, think.closer)))
    for letter in think.gap:
        yield from stream.accept(letter)
    stream.drop()


def _read_calls(stream: Stream, terms: Terms) -> Reader[None]:
    """What follows the opener shows which form the calls have, as models mix related ones."""
    calls = terms.form.calls
    ends = [marker for marker in (calls.opener, calls.closer) if marker]
    yield from stream.spaces()
    announced = bool((yield from stream.accept(calls.opener)))
    yield from stream.spaces()
    first = yield from stream.peek("{", "[", FUNCTION, *ends)
    if first in ("{", "["):
        yield from read_objects(stream, ends, only=None if announced else terms.tools)
    elif first == FUNCTION:
        yield from read_function(stream, terms.tools, announced=announced)
    elif "[ARGS]" in calls.markers:
        yield from read_named(stream, ends)
    else:
        raise Malformed
    if "".join(stream.kept).strip():
        stream.spill()
    yield from stream.spaces()
    if (yield from stream.accept(calls.closer)) or stream.ends_within(calls.closer):
        stream.drop()
