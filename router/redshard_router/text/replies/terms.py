"""What one request lets the model write, and where its prompt leaves off."""

from collections.abc import Sequence
from typing import Literal

from redshard_router.text.replies.formats import HARMONY, HARMONY_ENDS, ReplyFormat
from redshard_router.text.replies.tools import Tool

Phase = Literal["fresh", "reasoning", "answer"]
"""Whether the model may still begin to reason, is reasoning, or is past that."""


class Terms:
    """The grammar and the parser are both made from this, so that they agree.

    `prompt` is the rendered prompt, and `continued` the text of the final message if the model
    is to continue it. `answer` is an llguidance grammar for the content.

    | tool_choice | arguments                                   |
    |-------------|---------------------------------------------|
    | none        | no tools                                    |
    | auto        | tools                                       |
    | required    | tools, required=True                        |
    | named       | that tool, required=True, parallel=False    |
    """

    def __init__(
        self,
        form: ReplyFormat,
        prompt: str,
        tools: Sequence[Tool] = (),
        *,
        required: bool = False,
        parallel: bool = True,
        answer: str | None = None,
        continued: str = "",
    ) -> None:
        self.form = form
        self.tools = {tool.name: tool for tool in tools}
        self.required = required and bool(tools)
        self.strict = any(tool.strict for tool in tools)
        self.parallel = parallel
        self.answer = None if self.required else answer
        self.phase = _phase(form, prompt, continued)


def without_reasoning(form: ReplyFormat, prompt: str) -> str:
    """The prompt of a new turn, with the reasoning that it would lead to already over."""
    if (think := form.think) is None:
        return prompt
    if form.calls is HARMONY:
        prompt += think.opener
    return prompt + think.closer + think.gap if _phase(form, prompt, "") == "reasoning" else prompt


def _phase(form: ReplyFormat, prompt: str, continued: str) -> Phase:
    if form.think is None:
        return "answer"
    if form.calls is HARMONY:
        header, begun, body = prompt.rpartition("<|start|>")[2].partition("<|message|>")
        if not begun or body.endswith(HARMONY_ENDS):
            return "fresh"
        return "reasoning" if "<|channel|>analysis" in header else "answer"
    # Tags earlier in the prompt may be a user's words, so only its very end counts.
    opener, closer = form.think.opener, form.think.closer
    if continued.rfind(opener) > continued.rfind(closer) or prompt.rstrip().endswith(opener):
        return "reasoning"
    return "answer" if continued or prompt.rstrip().endswith(closer) else "fresh"
