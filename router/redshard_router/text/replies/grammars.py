"""Grammars that let a model reason freely, and then hold it to a call or to an answer's form."""

from redshard_router.text.replies import xml_grammar
from redshard_router.text.replies.formats import (
    BARE_NAME,
    HARMONY,
    HARMONY_ENDS,
    HERMES,
    QWEN_XML,
    CallFormat,
)
from redshard_router.text.replies.lark import ANY_TEXT, Lark, including
from redshard_router.text.replies.terms import Terms
from redshard_router.text.replies.tools import Tool
from redshard_router.text.replies.xml_calls import FUNCTION

_ANSWER = "reply_answer"
_NO_OBJECT = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


class Unwritable(ValueError):
    """No grammar can hold these tools in the model's format."""


def reply_grammar(terms: Terms) -> str:
    """The llguidance grammar for the whole of a reply that is not free.

    It is not compiled here: a schema that llguidance cannot enforce shows when it is validated.
    """
    if terms.answer is not None and _is_only_answer(terms):
        return terms.answer
    lark, think = Lark(terms.form.tokens), terms.form.think
    endings = [_calls(lark, terms)] if terms.tools else []
    head = lark.spell(think.answer_head if think and terms.phase != "answer" else "")
    if terms.answer is not None:
        if terms.tools and not terms.form.knows_tools:
            raise Unwritable("this model marks no call, so one could not be told from an answer")
        endings.append(f"{head} @{_ANSWER}")
    elif not terms.required:
        endings.append(f"{head} {_free_text(lark, terms, then=endings[0])}")
    source = lark.source(f"{_reasoning(lark, terms)} ({' | '.join(endings)})")
    return source if terms.answer is None else including(source, _ANSWER, terms.answer)


def _is_only_answer(terms: Terms) -> bool:
    """Harmony cannot turn to a call from inside an answer that a grammar holds."""
    return terms.phase == "answer" and (not terms.tools or terms.form.calls == HARMONY)


def _reasoning(lark: Lark, terms: Terms) -> str:
    think = terms.form.think
    if think is None or terms.phase == "answer":
        return ""
    # The parser sees only text, so it would take a marker that is spelled out for the token.
    ends = HARMONY_ENDS if terms.form.calls == HARMONY else [think.closer]
    rest = lark.text(ANY_TEXT, without=ends, then=think.closer + think.gap)
    return rest if terms.phase == "reasoning" else f"({lark.spell(think.opener)} {rest})?"


def _free_text(lark: Lark, terms: Terms, *, then: str) -> str:
    """Text in which the parser finds no call, and after it perhaps some calls."""
    form = terms.form.calls
    if form == HARMONY:
        return lark.text(ANY_TEXT, without=HARMONY.markers, then="")
    pattern = _NO_OBJECT if form.bare else ANY_TEXT
    if not form.opener:
        return pattern
    if form.opener not in terms.form.tokens:
        raise Unwritable("this model's calls can be strict only when a call is required")
    openers = [form.opener, FUNCTION] if form == QWEN_XML else [form.opener]
    return f"{lark.text(pattern, without=openers, then='')} ({then})?"


def _calls(lark: Lark, terms: Terms) -> str:
    form, think = terms.form.calls, terms.form.think
    call = lark.rule(" | ".join(_call(lark, form, tool) for tool in terms.tools.values()))
    start = lark.spell(form.start)
    if start and form.bare and terms.answer is None:
        start = f"({start})?"
    if think and form == HARMONY and terms.phase == "answer":
        start = lark.spell(think.closer + think.gap)  # The message that is open must end first.
    more = ""
    if terms.parallel and form.between is not None:
        more = f"({lark.spell(form.between)} {call})*"
        if form.between.isspace():
            # Some models end every call with a line break, which must not oblige them to go on.
            more += f" {lark.spell(form.between)}?"
    return f"{start} {call} {more} {lark.spell(form.end)}"


def _call(lark: Lark, form: CallFormat, tool: Tool) -> str:
    spellable = BARE_NAME.fullmatch(tool.name)
    if form == QWEN_XML and not (spellable and xml_grammar.fits_xml(tool)):
        form = HERMES  # The same tags around JSON, which can say anything.
    if not tool.name or ("NAME" in form.head and not spellable):
        raise Unwritable(f"this model cannot call a tool named {tool.name!r}")
    arguments = xml_grammar.parameters(lark, tool) if form == QWEN_XML else lark.json(tool.schema())
    return lark.rule(f"{lark.spell(form.head, tool.name)} {arguments} {lark.spell(form.tail)}")
