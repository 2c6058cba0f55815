import json
import random
import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, ConfigDict, Field

from redshard_router.text.grammar_process import translate
from redshard_router.text.grammars import Constraint
from redshard_router.text.replies import Tool, Unwritable, reply_grammar
from tests.replies.families import FAMILIES, TOOLS, calls_of, parse, text_of
from tests.replies.walks import vocabulary


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Node(Strict):
    size: Annotated[int, Field(ge=0, le=99)]
    next: "Node | None" = None


class Edit(Strict):
    text: str
    title: Annotated[str, Field(min_length=2, max_length=5)]
    code: Annotated[str, Field(pattern="^[0-9]{2}$")]
    unit: Literal["1", 'a"b\\', "true"]
    note: str | None = None
    mixed: Literal["1", 2] = 2
    node: Node | None = None
    flags: Annotated[list[bool], Field(max_length=2)] = []


class Odd(Strict):
    key: Annotated[bool, Field(alias='a> "b"\n')]


MODELS = {"edit": Edit, "edit_all": Strict, 'é"\\/.*|NAME%json#\x7f': Node, "odd": Odd}
TYPED = [Tool(name, model.model_json_schema()) for name, model in MODELS.items()]
ANSWER = LLMatcher.grammar_from_json_schema(Edit.model_json_schema())

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
each_vocabulary = pytest.mark.parametrize("markers", ["special", "added", "plain"])


def random_replies(family, markers, count, tools, **options):
    words, rng = vocabulary(markers), random.Random(0)
    reply = family.reply(tools, added=words.added, **options)
    grammar = reply_grammar(reply)
    return [parse(reply, [words.walk(grammar, rng)]) for _ in range(count)]


def valid_calls(pieces):
    calls = calls_of(pieces)
    for name, arguments in calls:
        MODELS[name].model_validate(arguments)
    return [name for name, _ in calls]


@each_family
@each_vocabulary
def test_required_calls_are_valid(family, markers):
    replies = random_replies(family, markers, 80, TYPED, required=True)
    names = [valid_calls(pieces) for pieces in replies]
    assert all(names)
    assert {name for made in names for name in made} == set(MODELS)
    assert not any(text_of("content", pieces) for pieces in replies)
    assert any(text_of("reasoning", pieces) for pieces in replies) == bool(family.reasoning)
    one_a_turn = family in (FAMILIES["llama"], FAMILIES["harmony"], FAMILIES["plain"])
    assert (max(map(len, names)) == 1) == one_a_turn


@each_family
@each_vocabulary
def test_a_named_choice_is_one_call(family, markers):
    for pieces in random_replies(family, markers, 8, TYPED[:1], required=True, parallel=False):
        assert valid_calls(pieces) == ["edit"]


@each_family
@each_vocabulary
def test_the_model_may_reason_before_an_answer_in_a_schema(family, markers):
    replies = random_replies(family, markers, 10, [], answer=ANSWER)
    for pieces in replies:
        Edit.model_validate_json(text_of("content", pieces))
    assert any(text_of("reasoning", pieces) for pieces in replies) == bool(family.reasoning)


@each_family
@each_vocabulary
def test_with_tools_and_a_schema_the_reply_is_a_call_or_an_answer(family, markers):
    if family is FAMILIES["plain"]:
        with pytest.raises(Unwritable):
            reply_grammar(family.reply(answer=ANSWER))
        return
    called = set()
    for pieces in random_replies(family, markers, 24, TYPED, answer=ANSWER):
        content = text_of("content", pieces)
        assert bool(valid_calls(pieces)) != bool(content and Edit.model_validate_json(content))
        called.add(not content)
    assert called == {False, True}


@each_family
@pytest.mark.parametrize("markers", ["special", "added"])
def test_strict_tools_leave_the_text_free_and_hold_every_call(family, markers):
    strict = [replace(tool, strict=True) for tool in TYPED]
    replies = random_replies(family, markers, 24, strict)
    names = [name for pieces in replies for name in valid_calls(pieces)]
    if family is FAMILIES["plain"]:  # Chance seldom opens a reply with a brace.
        accepts = partial(vocabulary(markers).accepts, reply_grammar(family.reply(strict)))
        assert accepts('{"name": "edit_all", "arguments": {}}')
        assert not accepts(' {"name": "edit", "arguments": {}}')
    else:
        assert names
    assert any(text_of("content", pieces) and not calls_of(pieces) for pieces in replies)


@pytest.mark.parametrize("family", ["hermes", "xml", "mistral", "harmony"])
@pytest.mark.parametrize(
    ("answer", "pattern"),
    [
        (LLMatcher.grammar_from_regex(r"\n?[a-c]{2}"), r"\n?[a-c]{2}"),
        ('start: rule_0 TEXT_0\nrule_0: "x"\nTEXT_0: /[yz]/', "x[yz]"),
        (
            json.dumps(
                {
                    "grammars": [
                        {"name": "top", "lark_grammar": 'start: "a" @rest'},
                        {"name": "rest", "lark_grammar": 'start: "b"'},
                    ]
                }
            ),
            "ab",
        ),
    ],
    ids=["regex", "lark", "parts"],
)
def test_any_form_of_grammar_can_be_wrapped(family, answer, pattern):
    for pieces in random_replies(FAMILIES[family], "special", 8, [], answer=answer):
        assert re.fullmatch(pattern, text_of("content", pieces))


@pytest.mark.parametrize(
    ("family", "prompt"),
    [
        ("hermes", "<think>\n\n</think>\n\n"),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_once_reasoning_is_closed_it_stays_closed(family, prompt):
    family = FAMILIES[family]
    assert reply_grammar(family.reply([], prompt=prompt, answer=ANSWER)) == ANSWER
    for pieces in random_replies(family, "special", 8, TYPED, prompt=prompt, required=True):
        assert valid_calls(pieces)
        assert not text_of("reasoning", pieces)


@each_vocabulary
@pytest.mark.parametrize(
    ("family", "text"),
    [
        (
            "hermes",
            "<think>\nSo.\n</think>\n\n"
            '<tool_call>\n{"name": "write", "arguments": {"path": "a", "mode": 1}}\n</tool_call>',
        ),
        (
            "xml",
            "So.\n</think>\n\n<tool_call>\n<function=write>\n<parameter=text>\na\n<b>\n"
            "</parameter>\n<parameter=mode>\n1\n</parameter>\n</function>\n</tool_call>\n",
        ),
        ("llama", '{"name": "now", "parameters": {}}'),
        ("llama", '<|python_tag|>{"name": "now", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS]write[ARGS]{"mode": 1}[TOOL_CALLS]now[ARGS]{}'),
        ("mistral_spaced", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]'),
        (
            "harmony",
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary"
            ' to=functions.write <|constrain|>json<|message|>{"path":"a","mode":1}',
        ),
    ],
    ids=lambda value: value[:14],
)
def test_what_a_model_writes_unforced_is_allowed(family, text, markers):
    words = vocabulary(markers)
    grammar = reply_grammar(FAMILIES[family].reply(added=words.added, required=True))
    assert words.accepts(grammar, text)
    assert not words.accepts(grammar, text.replace("write", "erase").replace("now", "never"))


@each_family
def test_a_schema_that_cannot_be_enforced_does_not_compile(family):
    unique = {"type": "array", "uniqueItems": True}
    tool = Tool("f", {"properties": {"x": unique}, "x-guidance": {"lenient": True}})
    grammar = reply_grammar(family.reply([tool], required=True))
    assert "uniqueItems" in vocabulary("plain").error(grammar)


def test_a_name_with_a_delimiter_is_quoted_or_refused():
    tool = Tool("a b>\n[c]")
    for family in ("hermes", "xml"):
        [pieces] = random_replies(
            FAMILIES[family], "special", 1, [tool], required=True, parallel=False
        )
        assert calls_of(pieces) == [(tool.name, {})]
    for family in ("mistral", "harmony"):
        with pytest.raises(Unwritable):
            reply_grammar(FAMILIES[family].reply([tool], required=True))


@each_family
def test_a_schema_may_spell_a_special_token(family):
    tool = Tool("f", {"properties": {"tag": {"const": "<think><eos>"}}, "required": ["tag"]})
    [pieces] = random_replies(family, "special", 1, [tool], required=True, parallel=False)
    assert calls_of(pieces) == [("f", {"tag": "<think><eos>"})]


@each_family
def test_a_free_reply_has_no_grammar(family):
    assert family.reply(TOOLS, parallel=False).is_free


@each_family
def test_terms_give_the_same_grammar_after_the_trip_to_the_checker(family):
    terms = family.reply(TYPED, added=vocabulary("special").added, required=True)
    assert translate(*json.loads(Constraint("reply", terms, "f").as_job())) == reply_grammar(terms)
