"""Constrained output. Grammars compile on threads, and slow ones are kept off the step loop."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from redshard_router.engine.plan import Masks

SLOW_SECONDS = 0.01
"""A step should wait no longer than this for its masks."""
QUICK_SECONDS = 0.0005
"""A sequence that was set aside returns once its masks have stayed below this."""
MANY = 8
"""Guides of one grammar take turns at its lexer, so threads pay only with this many lexers."""


class Guide:
    """One sequence's place in its grammar.

    Its mask is usually made while the step's forward pass runs. If it has been set `aside`, that
    pool makes the mask instead, and the sequence sits out of steps until then.
    """

    def __init__(
        self,
        compiled: Future[LLMatcher],
        recompile: Callable[[], LLMatcher] | None,
        output: list[int],
    ) -> None:
        """`recompile` is None if its lexer is its own."""
        self.compiled, self._recompile, self._output = compiled, recompile, output
        self.aside: ThreadPoolExecutor | None = None
        self.mask: Future[tuple[bytes, float]] | None = None
        self.cost = 0.0
        """The seconds of its slowest mask, fading with each step after."""
        self.stopped = False

    @cached_property
    def matcher(self) -> LLMatcher:
        return self.compiled.result().deep_copy()

    @property
    def lexer(self) -> int:
        """Is equal for guides that share one."""
        return id(self.compiled if self._recompile else self)

    @property
    def spoiled(self) -> bool:
        """A lexer that reaches a limit fails all who share it, whoever was the cause."""
        return bool(self._recompile) and self.matcher.get_error().startswith("lexer error")

    @property
    def ready(self) -> bool:
        """To join a step, once it has been compiled."""
        return not self.aside or bool(self.mask and self.mask.done())

    @property
    def quick(self) -> bool:
        """Whether a step can afford the masks for its drafts."""
        return not self.aside and self.cost <= QUICK_SECONDS

    def consume(self, token: int) -> str | None:
        """Returns the fault, if there is one."""
        self._output.append(token)
        self.matcher.consume_token(token)
        self.stopped = self.matcher.is_stopped()
        return self.matcher.get_error() or None if self.stopped else None

    def settle(self) -> None:
        """Follows the tokens of a step."""
        self.cost *= 0.9
        if self.aside:
            self.mask = self.aside.submit(self._timed_mask)

    def look_ahead(self, drafts: list[int], masks: Masks) -> None:
        """Given the first mask, makes the one after each draft. None is read past a wrong draft.

        It walks a copy, as llguidance cannot roll every grammar back.
        """
        ahead, start = None, time.thread_time()
        for place, draft in enumerate(drafts):
            if draft // 32 >= masks.shape[1] or not masks[place, draft // 32] >> draft % 32 & 1:
                break
            ahead = ahead or self.matcher.deep_copy()
            ahead.consume_token(draft)
            fill_next_token_bitmask(ahead, masks, place + 1)
        if (seconds := time.thread_time() - start) > SLOW_SECONDS:
            self.cost = seconds

    def _timed_mask(self) -> tuple[bytes, float]:
        start = time.thread_time()
        bits, seconds = self.matcher.compute_bitmask(), time.thread_time() - start
        # It would hold up all who share its lexer. A failed mask must stay with its fault.
        if self._recompile and seconds > QUICK_SECONDS and not self.matcher.is_error():
            self.matcher, self._recompile = self._recompile(), None
            self.matcher.consume_tokens(self._output)
        return bits, seconds


class Grammars:
    def __init__(self, vocabulary: Callable[[], LLTokenizer]) -> None:
        """Building the vocabulary holds the GIL, so it starts now, while there are no steps."""
        threads = (4, max(1, (os.cpu_count() or 1) // 2), 1)
        self._compiler, self._suspects, self._slow = map(ThreadPoolExecutor, threads)
        self.vocabulary = self._compiler.submit(vocabulary)
        self._compiled: WeakValueDictionary[str, Future[LLMatcher]] = WeakValueDictionary()
        self._executor = LLExecutor()

    def start(self, grammar: str, output: Sequence[int] = ()) -> Guide:
        if (compiled := self._compiled.get(grammar)) is None:
            compiled = self._compiled[grammar] = self._compiler.submit(self._compile, grammar)
        if output:
            compiled = self._compiler.submit(_advanced, compiled, output)
        return Guide(compiled, partial(self._compile, grammar), list(output))

    def start_alone(self, grammar: str, output: Sequence[int]) -> Guide:
        """Follows a `spoiled` guide. Later requests get a new lexer too."""
        self._compiled.pop(grammar, None)
        compiled = self._compiler.submit(self._compile, grammar)
        return Guide(self._compiler.submit(_advanced, compiled, output), None, list(output))

    def masks(self, drafts: dict[Guide, list[int]], blank: Masks) -> Masks:
        """They are made in `blank`, unless the model lacks some of the tokenizer's ids."""
        *firsts, count = accumulate((1 + len(own) for own in drafts.values()), initial=0)
        words = -(-self.vocabulary.result().vocab_size // 32)
        masks = blank[:count] if blank.shape[1] == words else np.zeros((count, words), np.int32)
        quick = []
        for guide, first in zip(drafts, firsts, strict=True):
            if guide.mask:
                (bits, seconds), guide.mask = guide.mask.result(), None
                masks[first] = np.frombuffer(bits, np.int32, words)
                guide.cost = max(seconds, guide.cost)
                pool = self._slow if seconds > SLOW_SECONDS else self._suspects
                guide.aside = pool if guide.cost > QUICK_SECONDS else None
            else:
                quick.append((guide, first))
        start = time.perf_counter()
        self._fill(quick, masks)
        if (seconds := time.perf_counter() - start) > SLOW_SECONDS:
            for guide, _ in quick:  # each is now timed alone, to find the cause
                guide.aside, guide.cost = self._suspects, seconds / len(quick)
        for guide, first in quick:
            if drafts[guide]:
                guide.look_ahead(drafts[guide], masks[first:])
        return masks

    def _fill(self, lines: list[tuple[Guide, int]], masks: Masks) -> None:
        if len({guide.lexer for guide, _ in lines}) >= MANY:
            lines.sort(key=lambda line: line[0].lexer)  # a thread takes a run of them
            fill_next_token_bitmask_par(self._executor, [(g.matcher, at) for g, at in lines], masks)
            return
        # llguidance's wrapper finds each line's address through NumPy, which adds a quarter.
        address, size = masks.ctypes.data, masks[0].nbytes
        for guide, at in lines:
            guide.matcher.unsafe_compute_mask_ptr(address + at * size, size)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary.result(), grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask builds most of the lexer
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


def _advanced(compiled: Future[LLMatcher], output: Sequence[int]) -> LLMatcher:
    matcher = compiled.result().deep_copy()
    matcher.consume_tokens(list(output))
    return matcher
