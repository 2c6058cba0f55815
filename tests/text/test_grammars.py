"""What each kind of constraint lets through, and which are refused."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from redshard_router.text.grammars import Constraint, GrammarChecker, GrammarRefusal
from redshard_router.text.replies import Tool
from redshard_router.text.vocabulary import grammar_vocabulary
from tests.replies.families import FAMILIES
from tests.text.checkpoints import SMOLLM, hub_tokenizer

SIZE, EOS = 49152, [2]
OBJECT = {"type": "object"}
AGE = {"properties": {"age": {"type": "integer", "maximum": 9}}, "required": ["age"]} | OBJECT


@pytest.fixture(scope="module")
def compiled():
    checker = GrammarChecker(hub_tokenizer(SMOLLM), SIZE, EOS, seconds=2)
    return lambda kind, source, *rest: checker.compile(
        Constraint(kind, source, "f", *rest).as_job()
    )


@pytest.fixture(scope="module")
def vocabularies():
    """Ours, and one with no slices."""
    folder = hub_tokenizer(SMOLLM)
    plain = LLTokenizer((folder / "tokenizer.json").read_text(), SIZE, EOS, slices=[])
    return grammar_vocabulary(folder, SIZE, EOS), plain


@pytest.fixture(scope="module")
def accepts(vocabularies):
    vocabulary, _ = vocabularies

    def accepts(grammar, text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(vocabulary.tokenize_str(text)) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (("json", AGE), ['{"age":3}', '{\n  "age": 3\n}'], ['{"age": 10}', "{}"]),
        (("json", '{"type": "object"}'), ['{"a": [1, 2]}'], ["[]", "{\n\n}", "{  }", "{} "]),
        (("json", OBJECT), ["{\n" + " " * 32 + "}"], ["{\n" + " " * 33 + "}"]),
        (("json", OBJECT, ""), ['{"a":1}'], ['{"a": 1}']),
        (("json", OBJECT, " {2}"), ['{"a":  1}'], ['{"a": 1}']),
        (("regex", r"\d+/\d"), ["12/3"], ["12/", "a"]),
        (("choice", ["a|b", '"🦩"\n']), ["a|b", '"🦩"\n'], ["a"]),
        (("grammar", '?start: "(" start ")" | "x"'), ["((x))"], ["((x)"]),
        (("grammar", '# sums\nroot ::= n ("+" n)*\nn ::= [0-9]'), ["1+2"], ["1+"]),
    ],
)
def test_each_kind(compiled, accepts, constraint, good, bad):
    grammar = compiled(*constraint)
    assert [text for text in good + bad if accepts(grammar, text)] == good


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", {"not": {}, "x-guidance": {"lenient": True}}, "not"),
        ("json", {"type": "string", "format": "colour"}, "colour"),
        ("json", {"$ref": "#"}, "no text satisfies"),
        ("json", "{", "line 1"),
        ("json", {"const": "a" * 2**20}, "over 1048576 characters"),
        ("regex", "(?=a)", "look-around"),
        ("grammar", "root ::= (", "Expected"),
        ("grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "not"),
        ("grammar", "start: a\na[temperature=0.5]: /.*/", "temperature"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_not_be_enforced_is_refused(compiled, kind, source, cause):
    with pytest.raises(GrammarRefusal, match=cause):
        compiled(kind, source)


@pytest.mark.parametrize("regex", ["[a-z ]{20}", "[A-Za-y ]{1,40}", r"([A-Z][a-z ]{5,17}\. ){2}"])
def test_slices_of_the_vocabulary_change_no_mask(regex, vocabularies):
    sliced, plain = (LLMatcher(each, LLMatcher.grammar_from_regex(regex)) for each in vocabularies)
    while not plain.is_stopped():
        allowed = plain.compute_logit_bias()
        assert sliced.compute_logit_bias() == allowed
        assert sliced.consume_token(token := allowed.index(200)) and plain.consume_token(token)


def many_references(count):
    """In XML, the grammar of each parameter holds the whole schema."""
    listed = {f"p{at}": {"$ref": "#/$defs/a"} for at in range(count)}
    tool = Tool("f", {"properties": listed, "$defs": {"a": {"type": "integer"}}})
    return FAMILIES["xml"].reply([tool], required=True)


def test_a_small_tool_whose_grammar_is_huge_is_refused(compiled):
    with pytest.raises(GrammarRefusal, match="over 1048576 characters"):
        compiled("reply", many_references(200))


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("grammar", "start: a0\n" + "".join(f'a{i}: a{i + 1} "a"\n' for i in range(10_000))),
        ("regex", "a?" * 50_000),
        ("reply", many_references(20_000)),
    ],
    ids=["overflows the stack", "takes too long", "takes too long to write"],
)
def test_a_grammar_that_ends_the_checker_fails_alone(compiled, accepts, kind, source):
    with pytest.raises(GrammarRefusal, match="too deeply, or too large"):
        compiled(kind, source)
    assert accepts(compiled("regex", "a+"), "aa")


@pytest.mark.parametrize(
    ("kind", "source"), [("json", {"const": "<|im_end|>"}), ("choice", ["<|im_end|>"])]
)
def test_a_constraint_may_spell_a_special_token(compiled, kind, source):
    vocabulary = grammar_vocabulary(hub_tokenizer(SMOLLM), SIZE, EOS)
    matcher, tokens = LLMatcher(vocabulary, compiled(kind, source), log_level=0), []
    while not matcher.is_stopped():
        tokens.append(matcher.compute_logit_bias().rindex(200))
        assert matcher.consume_token(tokens[-1])
    assert vocabulary.decode_str(tokens).strip('"') == "<|im_end|>"
