"""One sequence in flight: the engine's tokens go in, and events come out."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from redshard_router.api.generation import Generation
from redshard_router.api.metrics import Metrics
from redshard_router.api.types import ApiError, End, Event, ScoredToken
from redshard_router.messages import FinishReason, Request, Score, Started
from redshard_router.text.detokenizer import Detokenizer
from redshard_router.text.replies import ReplyParser
from redshard_router.text.stops import StopMatcher

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity and NaN, which JSON cannot hold."""


class Choice:
    """Tokens become text as they arrive, whether or not anyone reads.

    So a slow reader delays neither a stop string nor the metrics: it gets fewer, longer events,
    and holds no more memory than its reply takes.
    """

    def __init__(
        self,
        generation: Generation,
        index: int,
        token_bytes: Mapping[int, bytes],
        parser: ReplyParser | None,
        metrics: Metrics,
    ) -> None:
        self.request = generation.requests[index]
        self.asked = asked = generation.asked
        self.output: list[int] = []
        self._generation = generation
        self._index = index
        self._detokenizer = Detokenizer(token_bytes, self.request.prompt)
        self._stops = StopMatcher(asked.stop, keep=asked.keep_stop) if asked.stop else None
        self._parser = parser
        self._metrics = metrics

        self._queued = time.monotonic()
        self._started = self._first_token = self._last_token = 0.0
        """Each is 0 until it has happened."""
        self._cached_tokens = 0
        self._reasoned = 0
        self._stop_token: int | None = None

        self._text: list[str] = []
        self._taken = 0
        self._scored: list[ScoredToken] = []
        self._prompt_scores: list[Score] = []
        self._end: End | None = None
        self._announced = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    @property
    def ended_early(self) -> bool:
        """The text has ended it, which the engine cannot know."""
        return self.stop_string is not None or (self._parser is not None and self._parser.done)

    @property
    def ended(self) -> bool:
        return self._end is not None

    def remainder(self) -> Request:
        """What to ask of an engine that knows nothing of this choice."""
        if self.output:
            return replace(self.request, output=self.output, prompt_logprobs=None)
        self._prompt_scores.clear()  # they all come again
        return self.request

    def start(self, started: Started) -> None:
        self._started, self._cached_tokens = started.at, started.cached_tokens
        self._metrics.queue.observe(started.at - self._queued)
        self._metrics.prompt_tokens += len(self.request.prompt)
        self._metrics.cached_tokens += started.cached_tokens

    def add_prompt_scores(self, scores: Sequence[Score]) -> None:
        self._prompt_scores += map(_finite, scores)

    def add(self, token: int, score: Score | None, now: float) -> FinishReason | None:
        """Take the next token. If it is the last, return why."""
        metrics, request = self._metrics, self.request
        previous, self._last_token = self._last_token, now
        if self.output:
            metrics.inter_token.observe(now - previous)
        else:
            self._first_token = now
            metrics.first_token.observe(now - self._generation.arrived)
            metrics.prefill.observe(now - self._started)
            if self.asked.max_tokens == 0:
                return "length"
        self.output.append(token)
        metrics.generation_tokens += 1

        stopped = token in request.stop_tokens
        text = "" if stopped and not self.asked.keep_stop else self._detokenizer.feed(token)
        if score is not None:
            self._scored.append(ScoredToken(token, text, _finite(score)))
        if self._write(text):
            return "stop"
        if stopped:
            self._stop_token = token
            return "stop"
        return "length" if len(self.output) == request.max_tokens else None

    def finish(self, reason: FinishReason, error: ApiError | None = None) -> None:
        """Release held text and count the outcome. The engine client calls this exactly once."""
        if reason in ("stop", "length"):
            if not self.ended_early and self._write(self._detokenizer.flush()):
                reason = "stop"
            held = self._stops.flush() if self._stops else ""
            if self._parser:
                self._parser.feed(held)
                self._parser.flush()
            else:
                self._text.append(held)
            self._measure()
            ended = self._last_token
        else:
            ended = time.monotonic()
        started, first_token = self._started or ended, self._first_token or ended
        self._metrics.outcomes[reason] += 1
        calls = self._parser.calls if self._parser else 0
        self._end = End(
            reason=reason,
            stop=self.stop_string or self._stop_token,
            error=error,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self._cached_tokens,
            completion_tokens=len(self.output),
            reasoning_tokens=self._reasoned,
            called=calls > 0 and reason == "stop" and self.stop_string is None,
            admission_seconds=self._queued - self._generation.arrived,
            queue_seconds=started - self._queued,
            prefill_seconds=first_token - started,
            decode_seconds=ended - first_token,
        )
        self._generation.ends.append(self._end)
        if reason != "abort" or error:  # Otherwise the reader has left.
            self._announce()

    def _measure(self) -> None:
        metrics, decoding = self._metrics, self._last_token - self._first_token
        metrics.decode.observe(decoding)
        metrics.inference.observe(self._last_token - self._started)
        metrics.duration.observe(self._last_token - self._generation.arrived)
        if len(self.output) > 1:
            metrics.per_token.observe(decoding / (len(self.output) - 1))
        metrics.prompt_length.observe(len(self.request.prompt))
        metrics.reply_length.observe(len(self.output))
        metrics.reply_limit.observe(self.request.max_tokens)

    def _write(self, text: str) -> bool:
        """Return whether the text ends the reply."""
        stops, parser = self._stops, self._parser
        if stops is not None and len(self.output) > self.request.min_tokens:
            text = stops.feed(text)
        if parser is not None:
            if parser.feed(text):
                if parser.reasoned:
                    self._reasoned = len(self.output)
                if self.asked.stream:
                    self._announce()
            if parser.done:
                return True
        elif text:
            self._text.append(text)
            if self.asked.stream:
                self._announce()
        return stops is not None and stops.matched is not None

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._generation.announce(self._take)

    def _take(self) -> Event:
        text = "".join(self._text)
        pieces = None if self._parser is None else self._parser.take()
        tokens, self._taken = self.output[self._taken :], len(self.output)
        event = Event(
            self._index, text, pieces, tokens, self._scored, self._prompt_scores, self._end
        )
        self._text, self._scored, self._prompt_scores = [], [], []
        self._announced = False
        return event


def _finite(score: Score) -> Score:
    top = score.top_logprobs
    if score.logprob >= LOWEST_LOGPROB and (not top or top[-1] >= LOWEST_LOGPROB):
        return score
    # Given NaN second, `max` returns the first.
    logprob, *top = (max(LOWEST_LOGPROB, value) for value in (score.logprob, *top))
    return Score(logprob, score.rank, score.top_ids, top)
