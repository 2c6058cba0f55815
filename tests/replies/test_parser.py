import json
import random
import re

import pytest

from redshard_router.text.replies import ReplyParser, Tool
from tests.replies.families import FAMILIES, FILE, WRITE, calls_of, parse, settled, text_of

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def calling(family, **options):
    return family.reply(required=family is FAMILIES["plain"], **options)


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 40])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def parse_answer(family, text, **options):
    """Parse text that follows no reasoning, whole and by the letter."""
    reply = FAMILIES[family].reply(prompt="", **options)
    assert parse(reply, text) == parse(reply, [text])
    return parse(reply, [text])


@each_family
def test_a_whole_reply(family):
    pieces = parse(calling(family), [family.sample])
    assert text_of("reasoning", pieces) == family.reasoning
    assert text_of("content", pieces) == family.content
    assert calls_of(pieces) == [("write", WRITE), ("now", {})]


@each_family
def test_every_cut_gives_the_same_pieces(family):
    reply, text = calling(family), family.sample
    whole = parse(reply, [text])
    assert parse(reply, text) == whole
    for cut in range(len(text)):
        assert parse(reply, [text[:cut], text[cut:]]) == whole


@each_family
def test_damaged_replies_parse_the_same_however_they_are_split(family):
    rng = random.Random(0)
    parts = re.findall(r"<[^<>\n]*>|\[[A-Z_/]+]|\w+|.", family.sample, re.DOTALL)
    for _ in range(150):
        damaged = parts[: rng.choice([len(parts), rng.randrange(len(parts))])]
        for _ in range(rng.choice([1, 3, 20])):
            at = rng.randint(0, len(damaged))
            damaged[at : at + rng.randrange(3)] = rng.choices(parts, k=rng.randrange(3))
        text = "".join(damaged)
        reply = calling(family, parallel=rng.random() < 0.8)
        whole = parse(reply, [text])
        assert parse(reply, text) == whole, text
        assert parse(reply, split(text, rng)) == whole, text


@each_family
def test_a_reply_cut_off_anywhere_loses_no_words(family):
    reply = calling(family)
    for cut in range(len(family.sample)):
        text = family.sample[:cut]
        kept = "".join(text for _, text in parse(reply, [text]))
        for word in ("thin air", "On it", "write", "path", "a.py", "😀", " and ", "420", "now"):
            assert kept.count(word) == text.count(word), text


@each_family
def test_arguments_are_sent_as_they_come(family):
    parser = ReplyParser(calling(family))
    settled(parser, family.sample[: family.sample.index("é")])
    assert [(piece.kind, piece.text) for piece in settled(parser, "abc")] == [("arguments", "abc")]


@each_family
def test_only_the_first_call_is_kept_when_one_is_wanted(family):
    reply = calling(family, parallel=False)
    assert calls_of(parse(reply, family.sample)) == [("write", WRITE)]
    parser = ReplyParser(reply)
    parser.feed(family.sample)
    parser.flush()
    assert (parser.done, parser.calls) == (True, 1)


@each_family
def test_plain_text_is_untouched_and_not_held(family):
    parser = ReplyParser(family.reply(prompt=""))
    for word in ["  Hello", " a < b", " [1]", " {x}", " <think>", "\n\nBye "]:
        assert [(piece.kind, piece.text) for piece in settled(parser, word)] == [("content", word)]
    assert settled(parser) == []


@pytest.mark.parametrize("family", ["llama", "mistral_list", "plain"])
def test_without_tools_a_call_is_content(family):
    sample = FAMILIES[family].sample
    assert parse_answer(family, sample, tools=[]) == [("content", sample)]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "Use the <tool_call> tag.\n"),
        ("hermes", '<tool_call>\n{"name": "wri'),
        ("hermes", '<tool_call>{"name": "write", "path": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 3000),
        ("xml", "Write <function=unknown>\n</function>"),
        ("xml", "<tool_call>\n<function=write>\nno parameters"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"city": "Oslo"}'),
        ("llama", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]I would rather not"),
        ("harmony", "No header at all"),
        ("harmony", "<|channel|>final No message marker"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_not_a_call_is_content(family, text):
    assert parse_answer(family, text) == [("content", text)]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"mode": 1}, "name": "write"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": "{\\"mode\\": 1}"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "write", "arguments": {"mode": 1}\n</tool_call>'),
        ("hermes", ' <tool_call>{\n "name" : "write",\n "arguments" : {"mode": 1}\n}\n'),
        ("xml", "<function=write><parameter=mode>1</parameter></function>\n</tool_call>"),
        ("xml", '<tool_call>{"name": "write", "arguments": {"mode": 1}}</tool_call>'),
        ("llama", '\n{"name": "write", "parameters": {"mode": 1}}'),
        ("llama", '{"type": "function", "function": "write", "parameters": {"mode": 1}}'),
        ("mistral", '[TOOL_CALLS]write{"mode": 1}'),
        ("harmony", ' to=functions.write<|channel|>commentary json<|message|>{"mode": 1}'),
        ("harmony", '<|channel|>analysis to=write<|message|>{"mode": 1}<|end|>'),
    ],
)
def test_variants_of_a_call(family, text):
    assert parse_answer(family, text) == [("call", "write"), ("arguments", '{"mode": 1}')]


def test_a_broken_call_does_not_spoil_the_next():
    text = (
        '<tool_call>{"name": "write", "arguments": {"tags": [</tool_call>\n'
        '<tool_call>{"name": "other", "arguments": null}</tool_call>\nDone.'
    )
    assert parse_answer("hermes", text) == [
        *[("call", "write"), ("arguments", '{"tags": [')],
        *[("call", "other"), ("arguments", "{}"), ("content", "\nDone.")],
    ]


def test_a_cut_off_xml_call_is_not_valid_json():
    pieces = parse_answer("xml", "<tool_call>\n<function=write>\n<parameter=text>\nhalf a fi")
    assert pieces == [("call", "write"), ("arguments", '{"text": "half a fi')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '\n  "a"\n', '\n  "a"\n'),
        ({"type": "string"}, "a\n</parameter>", "a\n</parameter>"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullify", "nullify"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, FILE, FILE),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "string", "pattern": "^1"}, "12", "12"),
        ({"$ref": "#/$defs/Digit"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "-1.5e3", -1500),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": {}, "enum": 3, "anyOf": 3}, "words", "words"),
        (True, "[1]", [1]),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_xml_values_take_the_type_in_the_schema(schema, text, value):
    tool = Tool("f", {"properties": {"x": schema}, "$defs": {"Digit": {"enum": ["1", "2"]}}})
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    assert calls_of(parse_answer("xml", call, tools=[tool])) == [("f", {"x": value})]


def test_a_schema_too_large_to_read_between_tokens_gives_no_type():
    def value(choices):
        listed = {"x": {"anyOf": [{"$ref": "#/$defs/a"}] * 30}}
        tool = Tool("f", {"properties": listed, "$defs": {"a": {"enum": ["1"] * choices}}})
        call = "<tool_call><function=f><parameter=x>1</parameter></function>"
        return calls_of(parse_answer("xml", call, tools=[tool]))[0][1]["x"]

    assert (value(100), value(1000)) == ("1", 1)


@pytest.mark.parametrize(("end", "content"), [("\n</tool_call", ""), ("\n</top", "\n</top")])
def test_a_closing_marker_that_is_cut_off_is_no_content(end, content):
    pieces = parse_answer("hermes", '<tool_call>{"name": "now", "arguments": {}}' + end)
    assert (calls_of(pieces), text_of("content", pieces)) == ([("now", {})], content)


def test_empty_or_unfinished_reasoning():
    assert parse_answer("hermes", "<think>\n\n</think>\n\n  Hi") == [("content", "  Hi")]
    assert parse_answer("hermes", "\n<think>So </thi") == [("reasoning", "So </thi")]


def test_with_thinking_disabled_a_tag_is_content():
    reply = FAMILIES["hermes"].reply(prompt="<think>\n\n</think>\n\n")
    assert parse(reply, "<think>a</think>") == [("content", "<think>a</think>")]


def test_harmony_keeps_a_built_in_tool_in_the_reasoning():
    text = "<|channel|>analysis to=python code<|message|>1 + 1<|end|><|start|>assistant"
    assert parse_answer("harmony", text) == [("reasoning", "1 + 1")]
