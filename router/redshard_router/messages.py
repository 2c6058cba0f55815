"""What the API process and the engine process say to each other.

The API sends one `Start` and gets `Ready` or `Failed`. From then on it sends `Request` and
`Abort`, and the engine sends an `Update` after each step and after any other change of state.
"""

from typing import Literal

from msgspec import Struct

from redshard_router.settings import Settings

StepKind = Literal["prefill", "decode", "mixed"]
FinishReason = Literal["stop", "length", "abort", "error"]

MAX_TOP_LOGPROBS = 20


class AdapterRoom(Struct, frozen=True):
    """What the device sets aside for adapters."""

    slots: int
    rank: int
    modules: frozenset[str] | None = None
    """All that will ever be adapted, if that is known."""


class Start(Struct, frozen=True, tag=True):
    settings: Settings
    folder: str
    """The checkpoint on local disk."""
    tokenizer_size: int
    """One past the tokenizer's highest id. Output rows beyond it are padding, never sampled."""
    eos: frozenset[int] = frozenset()
    """What a grammar allows once it is satisfied."""
    adapters: AdapterRoom | None = None
    draft_folder: str | None = None


class Sampling(Struct, frozen=True):
    """Applied in this order: bias, penalties, temperature, min_p and top_k, top_p."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    """In [0, 2**64). The API draws one for a request that has none."""
    logit_bias: dict[int, float] = {}
    """Finite numbers, by ids below the vocabulary's size."""


class Adapter(Struct, frozen=True):
    """A LoRA adapter that the API has checked against `Ready`. The engine reads it when needed."""

    name: str
    folder: str
    digest: str
    """Of its contents, in hexadecimal. Adapters with equal digests are the same to the engine."""


class Request(Struct, frozen=True, tag=True):
    """One sequence to generate. The API has checked it against the limits in `Ready`."""

    id: int
    prompt: list[int]
    max_tokens: int
    """At least 1, and at most `max_model_len` less the prompt."""
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    """Each ends the request, and is reported as its last token."""
    min_tokens: int = 0
    """No stop token is drawn before this many others. Never set together with a grammar."""
    grammar: str | None = None
    """In llguidance's form. The request stops once no token can follow."""
    logprobs: int | None = None
    """Score each output token, with this many of the likeliest, up to MAX_TOP_LOGPROBS."""
    prompt_logprobs: int | None = None
    """The same for each prompt token after the first."""
    cache_salt: str = ""
    priority: int = 0
    """Lower numbers start earlier and are preempted later."""
    output: list[int] = []
    """What an earlier engine has generated. It counts towards `max_tokens`."""
    adapter: Adapter | None = None

    @property
    def cache_root(self) -> str:
        """Requests share cached prefixes only if this is equal."""
        return f"{self.adapter.digest if self.adapter else ''}:{self.cache_salt}"


class Abort(Struct, frozen=True, tag=True):
    """Ends a request in any state. An id that has already finished is ignored."""

    id: int


class Ready(Struct, frozen=True, tag=True):
    max_model_len: int
    """The longest prompt plus output. A sequence of this length always fits the KV pool."""
    vocab_size: int
    """Prompt ids must be below this."""
    kv_tokens: int
    page_size: int
    step_timeout: int = 120
    """Seconds that no healthy step takes on this device."""
    adaptable: dict[str, tuple[int, int]] = {}
    """The outputs and inputs of each module that has room for adapters, on any stage."""


class Failed(Struct, frozen=True, tag=True):
    """The engine could not start, or has broken, and is exiting."""

    message: str


class Started(Struct, frozen=True, array_like=True):
    """A request left the queue for the first time. Resuming after preemption is not reported."""

    id: int
    at: float
    """By `time.monotonic`, which both processes share."""
    cached_tokens: int


class Finished(Struct, frozen=True, array_like=True):
    """Sent exactly once for each request, with or after its last token."""

    id: int
    reason: FinishReason
    error: str | None = None
    by_grammar: bool = False
    """The error lies in the request's grammar."""


class Score(Struct, frozen=True, array_like=True, gc=False):
    """The model's own opinion of one token, before any bias, penalty, mask or temperature."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    top_ids: list[int]
    top_logprobs: list[float]
    """Likeliest first."""


class Update(Struct, tag=True):
    """News since the last update. Read it in field order."""

    started: list[Started] = []
    prompt_scores: list[tuple[int, list[Score]]] = []
    """A request's id, and the scores of its next prompt tokens. All precede its first token."""
    scores: list[Score] = []
    """One for each of `tokens` whose request asked for logprobs, in that order."""
    ids: list[int] = []
    tokens: list[int] = []
    """`tokens[i]` belongs to request `ids[i]`. An id may repeat."""
    finished: list[Finished] = []
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0
    """Of the tokens that were drafted."""
    step: tuple[StepKind, float] | None = None
    """The kind and device seconds of the step that ended, if one did."""
    step_bytes: int = 0
    """The weights and KV that it had to read, if it only decoded."""
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    """The share of the pool that running requests hold, from 0 to 1."""


ToEngine = Start | Request | Abort
ToApi = Ready | Failed | Update
