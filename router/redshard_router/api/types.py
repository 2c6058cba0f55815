"""The one request that every dialect translates to, and the events that it translates from."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from redshard_router.messages import FinishReason, Score
from redshard_router.text.chat_template import Ending
from redshard_router.text.conversations import Message
from redshard_router.text.grammars import Constraint
from redshard_router.text.replies import Piece, Tool


class ApiError(Exception):
    """A request cannot be served. `param` names the field at fault, if one is."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        self.param = param
        self._cause = message
        # It may quote a client's lone surrogate, which JSON text cannot hold.
        self.message = (
            (f"{param}: {message}" if param else message).encode(errors="replace").decode()
        )
        super().__init__(self.message)

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        return ApiError(self.status, self._cause, self.param and names.get(self.param, self.param))


class Text(Struct, frozen=True):
    text: str
    add_special_tokens: bool = True


class ToolUse(Struct, frozen=True):
    offered: Sequence[Tool]
    """What the prompt lists."""
    allowed: Sequence[Tool]
    """What may be called: at least one."""
    required: bool
    parallel: bool


class Chat(Struct, frozen=True):
    messages: Sequence[Message]
    ending: Ending = "new turn"
    variables: Mapping[str, Any] = {}
    """What the template gets besides the messages."""
    add_special_tokens: bool = False
    """A template writes BOS and its like itself."""
    tools: ToolUse | None = None
    effort: str | bool | None = None
    """How much to reason: a level, or only whether. "none" is False, and None the default."""


Prompt = Text | Chat | list[int]


class Truncation(Struct, frozen=True):
    keep: int | None
    """The most tokens in a prompt. None keeps as many as leave room for the reply."""
    drop: Literal["left", "right"] = "left"


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """None takes the model's default. The dialect has checked each number's range."""

    prompts: Sequence[Prompt]
    n: int = 1
    """Choices for each prompt. Choice `i` continues prompt `i // n`."""
    stream: bool = False
    """Without it, each choice gives one event."""
    model: str | None = None
    field_names: Mapping[str, str] = {}
    """The client's names for the fields that errors blame, where they differ from ours."""

    truncation: Truncation | None = None
    max_tokens: int | None = None
    """Refused if it does not fit the context. With 0, only the prompt is read."""
    default_max_tokens: int | None = None
    """Used without `max_tokens`, and cut to fit the context."""
    min_tokens: int = 0

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    constraint: Constraint | None = None

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    keep_stop: bool = False
    """Whether the text includes the stop string or stop token."""
    skip_special_tokens: bool = True

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    priority: int = 0

    @property
    def chat(self) -> Chat | None:
        """A chat is always a request's only prompt."""
        return prompt if isinstance(prompt := self.prompts[0], Chat) else None

    @property
    def grammar_field(self) -> str:
        """The field to blame for a fault in the reply's whole grammar."""
        has_tools = self.chat and self.chat.tools
        return self.constraint.field if self.constraint and not has_tools else "tools"


class End(Struct, frozen=True, kw_only=True):
    """How one choice ended."""

    reason: FinishReason
    stop: str | int | None
    """The stop string or stop token that ended it, if one did."""
    error: ApiError | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """Those of them up to the last that added to the reasoning."""
    called: bool
    """It made calls, and neither a limit nor a stop string cut it short."""
    admission_seconds: float
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float

    @property
    def seconds(self) -> float:
        """From the request's arrival."""
        waited = self.admission_seconds + self.queue_seconds
        return waited + self.prefill_seconds + self.decode_seconds


class ScoredToken(Struct, gc=False):
    id: int
    text: str
    """The characters that this token completes, before any stop string is cut from them."""
    score: Score


class Event(Struct):
    """All of one choice's output since its last event.

    Each has text or pieces, but for the choice's last, which has `end`. Unless the choice failed,
    that one also has its last token.
    """

    index: int
    text: str
    pieces: list[Piece] | None
    """For a chat that may reason or call, the reply in parts, in place of `text`."""
    tokens: list[int]
    scored: list[ScoredToken]
    """The same tokens, if `logprobs` was asked for."""
    prompt_scores: Sequence[Score]
    """In a choice's first event, if `prompt_logprobs` was asked for. They begin at token 1."""
    end: End | None
    last: bool = False
    """No event follows: every choice has ended, or this one has failed."""
