"""The scheduler's record of one request."""

from array import array

from redshard_router.engine.grammars import Guide
from redshard_router.engine.pages import Name
from redshard_router.engine.plan import Admission, Scoring
from redshard_router.messages import Request

TOKEN_BYTES = array("i").itemsize


class Sequence:
    def __init__(self, request: Request, arrival: int, guide: Guide | None) -> None:
        self.request = request
        self.precedence = (request.priority, arrival)
        self.guide = guide
        """Has consumed the confirmed output, so preemption leaves it alone."""
        self.tokens = array("i", request.prompt + request.output)
        """Confirmed tokens only: the prompt, then the output that has come back."""
        self.limit = len(request.prompt) + request.max_tokens
        self.length = len(self.tokens)
        """Confirmed tokens, and those that steps in flight will draw."""
        self.slack = 0
        """How many of those, and of `scheduled`, are drafts that may yet be rejected."""
        self.right = self.tried = 0.0
        """Fading counts of its drafts, up to the first wrong one of each step."""
        self.unscored = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        """How many tokens at the prompt's end still need a score."""
        self.started = False
        self.finished = False

        # The rest describes its place on the device, and is set at each admission.
        self.row = -1
        self.tables: list[list[int]] = []
        """For each group, a page for each PAGE_SIZE scheduled tokens, or 0 behind its window."""
        self.pages: list[int] = []
        """The first of those tables."""
        self.state = 0
        self.rope_shift = 0
        self.marks: list[int] = []
        """The positions at which its recurrent state is to be cached, last first."""
        self.scheduled = 0
        """Tokens whose keys and values are stored, or will be by a step in flight."""
        self.published = 0
        """Tokens offered to the prefix cache."""
        self.prefix: Name = request.cache_root
        """The cache's name for those tokens."""

    @property
    def reusable(self) -> int:
        """How many tokens the cache may supply: all but those whose logits are needed."""
        return len(self.request.prompt) - 1 - self.unscored if self.unscored else self.length - 1

    def admission(self) -> Admission:
        request, prompt = self.request, len(self.request.prompt)
        tokens, tables = self.tokens.tobytes(), [table.copy() for table in self.tables]
        admission = Admission(
            self.row, tokens, prompt, self.scheduled, tables, request.sampling, self.state
        )
        admission.rope_shift = self.rope_shift
        if request.min_tokens and request.stop_tokens:
            admission.banned_until = min(self.limit, prompt + request.min_tokens)
            admission.banned = request.stop_tokens
        return admission

    def take_scoring(self, entry: int, count: int) -> Scoring | None:
        """The prompt tokens that the next `count` tokens predict, and that have no score yet."""
        first = self.reusable
        targets = self.request.prompt[first + 1 : self.scheduled + count + 1]
        self.unscored -= len(targets)
        top = self.request.prompt_logprobs or 0
        return Scoring(entry, first - self.scheduled, targets, top) if targets else None
