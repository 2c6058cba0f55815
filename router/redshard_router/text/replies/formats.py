"""How each family of models writes calls and reasoning, and how its template gives that away."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from redshard_router.settings import StartupError

BARE_NAME = re.compile(r"[^\s<>\[\]{}]+")
"""The tool names that can be read back from a format that does not quote them."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written `start call (between call)* end`. A call is `head arguments tail`."""

    signs: tuple[str, ...]
    """Patterns that are all found in the source of a template that uses this format."""
    start: str = ""
    head: str
    """NAME stands for the tool's name, and QUOTED for the same as a JSON string."""
    tail: str = ""
    between: str | None = None
    """None where the model makes one call a turn."""
    end: str = ""
    opener: str = ""
    """The marker that announces calls in the middle of text."""
    closer: str = ""
    bare: bool = False
    """A reply that opens with a JSON object may be a call without the opener."""
    markers: tuple[str, ...] = ()
    """Each may be a token of its own."""
    stops: tuple[str, ...] = ()
    """Tokens that end a reply, though a checkpoint may not list them as EOS."""
    short_ids: bool = False


@dataclass(frozen=True, kw_only=True)
class ThinkFormat:
    """A reply is written `opener reasoning closer gap`, then calls or `answer_head answer`."""

    signs: tuple[str, ...]
    opener: str
    closer: str
    gap: str = ""
    answer_head: str = ""
    markers: tuple[str, ...]


# One call a turn: a model that was never taught calls repeats them for as long as it may.
PLAIN = CallFormat(signs=(), head='{"name": QUOTED, "arguments": ', tail="}", bare=True)
HERMES = CallFormat(
    signs=("<tool_call>", r"""arguments\\?["']:"""),
    head='<tool_call>\n{"name": QUOTED, "arguments": ',
    tail="}\n</tool_call>",
    between="\n",
    opener="<tool_call>",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
QWEN_XML = replace(
    HERMES,
    signs=("<tool_call>", "<function=", "<parameter="),
    head="<tool_call>\n<function=NAME>\n",
    tail="</function>\n</tool_call>",
    markers=(*HERMES.markers, "<function=", "</function>", "<parameter=", "</parameter>"),
)
LLAMA = CallFormat(
    signs=(r"<\|start_header_id\|>", r'"parameters\\?":'),
    start="<|python_tag|>",
    head='{"name": QUOTED, "parameters": ',
    tail="}",
    opener="<|python_tag|>",
    bare=True,
    markers=("<|python_tag|>",),
    stops=("<|eom_id|>", "<|eot_id|>"),
)
MISTRAL = CallFormat(
    signs=(r"\[TOOL_CALLS]", r"\[ARGS]"),
    head="[TOOL_CALLS]NAME[ARGS]",
    between="",
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
MISTRAL_LIST = replace(
    MISTRAL,
    signs=(r"\[TOOL_CALLS]",),
    start="[TOOL_CALLS][",
    head=PLAIN.head,
    tail="}",
    between=", ",
    end="]",
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, signs=(r"\[TOOL_CALLS] \[",), start="[TOOL_CALLS] [")
HARMONY = CallFormat(
    signs=(r"<\|start\|>", r"<\|channel\|>", r"<\|message\|>"),
    head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    stops=("<|call|>", "<|return|>"),
)

THINK = ThinkFormat(
    signs=("</?think>",),
    opener="<think>",
    closer="</think>",
    gap="\n\n",
    markers=("<think>", "</think>"),
)
MISTRAL_THINK = ThinkFormat(
    signs=(r"\[THINK]",), opener="[THINK]", closer="[/THINK]", markers=("[THINK]", "[/THINK]")
)
HARMONY_THINK = ThinkFormat(
    signs=HARMONY.signs,
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    gap="<|start|>assistant",
    answer_head="<|channel|>final<|message|>",
    markers=HARMONY.markers,
)
HARMONY_ENDS = ("<|end|>", "<|start|>", *HARMONY.stops)
"""Any of these ends the text of a Harmony message."""

_MISTRALS = (MISTRAL, MISTRAL_SPACED_LIST, MISTRAL_LIST)
_CALL_FORMATS = (HARMONY, QWEN_XML, HERMES, *_MISTRALS, LLAMA, PLAIN)
_THINK_FORMATS = (HARMONY_THINK, MISTRAL_THINK, THINK)

TOOL_PARSERS: Mapping[str, Sequence[CallFormat]] = {
    "hermes": [HERMES],
    "llama3_json": [LLAMA],
    "llama4_json": [LLAMA],
    "mistral": _MISTRALS,
    "openai": [HARMONY],
    "qwen3_coder": [QWEN_XML],
    "qwen3_xml": [QWEN_XML],
}
"""By the names of vLLM's --tool-call-parser. Among several, the template decides, else the last."""

REASONING_PARSERS: Mapping[str, Sequence[ThinkFormat]] = {
    "deepseek_r1": [THINK],
    "deepseek_v3": [THINK],
    "glm45": [THINK],
    "mistral": [MISTRAL_THINK],
    "nemotron_v3": [THINK],
    "openai_gptoss": [HARMONY_THINK],
    "qwen3": [THINK],
}
"""By the names of vLLM's --reasoning-parser."""

_Format = TypeVar("_Format", CallFormat, ThinkFormat)


@dataclass(frozen=True)
class ReplyFormat:
    """How one model writes its replies."""

    calls: CallFormat
    think: ThinkFormat | None
    tokens: Mapping[str, int]
    """The markers that the tokenizer holds as tokens. They must show in the text that is parsed."""
    ending_tokens: frozenset[int]

    @property
    def knows_tools(self) -> bool:
        """If not, `describe_tools` can introduce them."""
        return self.calls != PLAIN

    def stop_tokens(self, eos: Iterable[int]) -> frozenset[int]:
        """The checkpoint's EOS tokens, corrected: no marker ends a reply, and a call's end does."""
        return self.ending_tokens.union(eos).difference(self.tokens.values())

    def template_id(self, call_id: str) -> str:
        """The id that the template is given for an earlier call and for its result."""
        if not self.calls.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def recognise(
    template: str,
    added_tokens: Mapping[str, int],
    *,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> ReplyFormat:
    """The format that a chat template's source shows, unless a parser is named.

    `added_tokens` holds all of the tokenizer's added tokens, special or not, by their text.
    """
    calls = _find(template, _CALL_FORMATS, TOOL_PARSERS, tool_parser) or PLAIN
    think = _find(template, _THINK_FORMATS, REASONING_PARSERS, reasoning_parser)
    if calls == HARMONY or think == HARMONY_THINK:
        calls, think = HARMONY, HARMONY_THINK
    markers = calls.markers + (think.markers if think else ())
    tokens = {marker: added_tokens[marker] for marker in markers if marker in added_tokens}
    ending = frozenset(added_tokens[stop] for stop in calls.stops if stop in added_tokens)
    return ReplyFormat(calls, think, tokens, ending)


def _find(
    template: str,
    formats: Sequence[_Format],
    by_name: Mapping[str, Sequence[_Format]],
    name: str | None,
) -> _Format | None:
    if name:
        if name not in by_name:
            raise StartupError(f"there is no parser {name!r}; choose from {', '.join(by_name)}")
        formats = by_name[name]
    shown = (form for form in formats if all(re.search(sign, template) for sign in form.signs))
    return next(shown, formats[-1] if name else None)
