"""What one request lets the model write, and where its prompt leaves off."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from redshard_router.text.replies.formats import HARMONY, HARMONY_ENDS, ReplyFormat
from redshard_router.text.replies.tools import Tool

Phase = Literal["fresh", "reasoning", "answer"]
"""Whether the model may still begin to reason, is reasoning, or is past that."""


class Terms(Struct, frozen=True):
    """The grammar and the parser are both made from these, so that they agree.

    They are plain data, since the grammar is made in another process.
    """

    form: ReplyFormat
    phase: Phase
    tools: Mapping[str, Tool] = {}
    """Those that may be called, by name."""
    required: bool = False
    """One of them must be."""
    parallel: bool = True
    answer: str | None = None
    """An llguidance grammar for the content. A reply that must be a call has none."""

    @property
    def is_free(self) -> bool:
        """No grammar holds the reply."""
        return not (self.answer or self.required or any(t.strict for t in self.tools.values()))


def without_reasoning(form: ReplyFormat, prompt: str) -> str:
    """The prompt of a new turn, with the reasoning that it would lead to already over."""
    if (think := form.think) is None:
        return prompt
    if form.calls == HARMONY:
        prompt += think.opener
    is_open = phase_after(form, prompt) == "reasoning"
    return prompt + think.closer + think.gap if is_open else prompt


def phase_after(form: ReplyFormat, prompt: str, continued: str = "") -> Phase:
    """`continued` is the text of the final message, if the model is to continue it."""
    if form.think is None:
        return "answer"
    if form.calls == HARMONY:
        header, begun, body = prompt.rpartition("<|start|>")[2].partition("<|message|>")
        if not begun or body.endswith(HARMONY_ENDS):
            return "fresh"
        return "reasoning" if "<|channel|>analysis" in header else "answer"
    # Tags earlier in the prompt may be a user's words, so only its very end counts.
    opener, closer = form.think.opener, form.think.closer
    if continued.rfind(opener) > continued.rfind(closer) or prompt.rstrip().endswith(opener):
        return "reasoning"
    return "answer" if continued or prompt.rstrip().endswith(closer) else "fresh"
