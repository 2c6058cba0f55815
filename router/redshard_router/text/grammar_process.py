"""The child process of `GrammarChecker`. It answers each line of JSON with one line."""

import json
import re
import resource
import signal
import sys
import threading
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import convert

from redshard_router.text.grammars import ConstraintKind, GrammarRefusal, bounded
from redshard_router.text.replies import Terms, reply_grammar
from redshard_router.text.replies.lark import unforced
from redshard_router.text.vocabulary import grammar_vocabulary

# Left unbounded, a small model can write whitespace until its tokens run out.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"

_MEMORY_BYTES = 4 << 30
# Less than any thread of the engine has, so that what compiles here compiles there.
_STACK_BYTES = 1 << 20
_FAULT_CHARACTERS = 500
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_RULE_TEMPERATURE = re.compile(r"^[ \t]*[\w-]+\[[^]\n]*\btemperature\s*=", re.MULTILINE)


def translate(kind: ConstraintKind, source: str, whitespace: str | None) -> str:
    if kind == "reply":
        return bounded(reply_grammar(convert(json.loads(source), Terms)))
    return unforced(_grammar(kind, source, whitespace))


def _grammar(kind: ConstraintKind, source: str, whitespace: str | None) -> str:
    if kind == "json":
        gaps = JSON_WHITESPACE if whitespace is None else whitespace or None
        return LLMatcher.grammar_from_json_schema(
            source,
            defaults={"whitespace_pattern": gaps, "whitespace_flexible": False},
            overrides={"lenient": False, "coerce_one_of": False},
        )
    if kind in ("regex", "choice"):
        return grammar_from(kind, source)
    if _RULE_TEMPERATURE.search(source):
        raise GrammarRefusal("a rule cannot set its own temperature")
    return grammar_from("lark", gbnf_to_lark(source) if _GBNF_ROOT.search(source) else source)


def check(grammar: str, vocabulary: LLTokenizer) -> None:
    """Go as far as the first mask, which finds the grammars that no text satisfies."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    if warnings := matcher.get_grammar_warnings():  # Each tells of something left unenforced.
        raise GrammarRefusal(warnings[0])
    matcher.compute_bitmask()
    if fault := matcher.get_error():
        raise GrammarRefusal("no text satisfies it" if fault.startswith("NoExtension") else fault)


def answer_jobs() -> None:
    folder, vocab_size, eos, seconds = json.loads(input())
    vocabulary = grammar_vocabulary(Path(folder), vocab_size, eos)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(seconds)  # With no handler, it ends the process.
        try:
            grammar, fault = translate(*json.loads(line)), None
            check(grammar, vocabulary)
        except Exception as error:  # The GBNF parser raises nothing narrower.
            grammar, fault = "", str(error).strip()[:_FAULT_CHARACTERS] or repr(error)
        signal.alarm(0)
        print(json.dumps([grammar, fault]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=answer_jobs).start()
