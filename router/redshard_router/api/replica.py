"""One engine, and the choices that were given to it. They outlive any one process of its."""

import logging
import time
from collections.abc import Iterable
from typing import Protocol

from redshard_router.api.backlog import Backlog
from redshard_router.api.choice import Choice
from redshard_router.api.metrics import Metrics
from redshard_router.api.quarantine import GUILTY, Quarantine, Records
from redshard_router.api.routing import SeenPrefixes
from redshard_router.api.supervisor import Connection, EngineProcess, Supervisor
from redshard_router.api.types import ApiError
from redshard_router.messages import Abort, Finished, FinishReason, Start, Update
from redshard_router.wire import frame

logger = logging.getLogger(__name__)

MAX_FATAL_PROMPTS = 3
"""If this many end an engine with no step between them, it is the engine that is broken."""


class Fleet(Protocol):
    """What the replicas share."""

    metrics: Metrics
    backlog: Backlog
    deaths: Records
    fatal_prompts: set[int]
    """Hashes, since the last step that ended."""

    def rehome(self) -> None:
        """A replica has come or gone."""

    def stop(self, cause: str) -> None: ...


class Replica:
    """Hands each update's news to the open choices. Whatever ends one removes it first."""

    def __init__(self, index: int, process: EngineProcess, start: Start, fleet: Fleet) -> None:
        self.name = f"replica {index}" if start.settings.data_parallel_size > 1 else "the engine"
        self.supervisor = Supervisor(process, start, self)
        self.metrics = fleet.metrics.add_replica()
        self.seen = SeenPrefixes()
        self.retired = False
        """It could not be restarted."""
        self._fleet = fleet
        self._connection: Connection | None = None
        self._quarantine = Quarantine(fleet.deaths)
        self._open: dict[int, Choice] = {}
        self._held: dict[int, Choice] = {}
        """Those that the engine does not have, because it is restarting or they are suspects."""
        self._scored: set[int] = set()
        """Requests whose tokens come with scores. An aborted one's do until the engine ends it."""

    @property
    def choices(self) -> Iterable[Choice]:
        return self._open.values()

    @property
    def load(self) -> int:
        return len(self._open)

    @property
    def busy(self) -> bool:
        return len(self._open) > len(self._held)

    @property
    def trouble(self) -> str | None:
        if not (self._connection and self._connection.is_open):
            return "the engine is restarting"
        if self._connection.silence > self._connection.patience / 2:
            return "the engine is making no progress"
        return None

    @property
    def takes_work(self) -> bool:
        return not (self.trouble or self._quarantine.isolating)

    def add(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            self._open[choice.request.id] = self._held[choice.request.id] = choice
            self.metrics.routed += 1
        self._send_held()

    def hand_over(self) -> list[Choice]:
        """Let go of held choices. Suspects stay, so that they can kill no further replica."""
        suspect = self._quarantine.suspects
        leaving = [c for c in self._held.values() if self.retired or not suspect(c)]
        for choice in leaving:
            del self._open[choice.request.id], self._held[choice.request.id]
        self._send_held()
        return leaving

    def abort(self, request_id: int) -> None:
        if request_id in self._open:
            self._withdraw(request_id)
            self._end(request_id, "abort")
            self._send_held()

    def retire(self, cause: str) -> None:
        self.supervisor.close(cause)
        self.retired, self.metrics.kv_tokens = True, 0
        self._connection, self.metrics.ready, self._held = None, False, self._open.copy()

    def stop(self, cause: str) -> None:
        self.supervisor.close(cause)
        self.metrics.ready, self.metrics.latest = False, Update()
        for request_id in list(self._open):
            self._end(request_id, "error", ApiError(503, cause))

    def engine_ready(self, connection: Connection) -> None:
        self._connection, self.metrics.ready = connection, True
        self._send_held()
        self._fleet.rehome()

    def engine_lost(self) -> None:
        fleet = self._fleet
        self._connection, self.metrics.ready = None, False
        fleet.metrics.restarts += 1
        self._scored.clear()
        self.seen.clear()
        running = [choice for key, choice in self._open.items() if key not in self._held]
        self._held = self._open.copy()
        if guilty := self._quarantine.blame(running):
            logger.error("A request has ended the engine %d times, and will not resume", GUILTY)
            error = ApiError(500, f"the engine failed {GUILTY} times on this request")
            self._end(guilty.request.id, "error", error)
            fleet.fatal_prompts.add(hash(tuple(guilty.request.prompt)))
            if len(fleet.fatal_prompts) == MAX_FATAL_PROMPTS:
                fleet.stop(f"the engine failed on {MAX_FATAL_PROMPTS} different prompts in a row")
        self._send_held()
        fleet.rehome()

    def apply(self, update: Update) -> None:
        now, find, fleet = time.monotonic(), self._open.get, self._fleet
        update.waiting += len(self._held)
        self.metrics.latest = update
        fleet.metrics.record(update)
        if update.step:
            fleet.fatal_prompts.clear()
        for started in update.started:
            if fleet.backlog.remove(started.id):  # one that resumes has started before
                self._open[started.id].start(started)
        for request_id, prompt_scores in update.prompt_scores:
            if choice := find(request_id):
                choice.add_prompt_scores(prompt_scores)
        scored, scores = self._scored, iter(update.scores)
        for request_id, token in zip(update.ids, update.tokens, strict=True):
            score = next(scores) if request_id in scored else None
            if (choice := find(request_id)) and (reason := choice.add(token, score, now)):
                if choice.ended_early:
                    self._withdraw(request_id)
                self._end(request_id, reason)
        for finished in update.finished:
            scored.discard(finished.id)
            if choice := find(finished.id):
                self._end(finished.id, finished.reason, _error(finished, choice))
        if self._held:
            self._send_held()

    def _send_held(self) -> None:
        if not (self._connection and self._connection.is_open):
            self.metrics.latest = Update(waiting=len(self._held))
        elif choices := self._quarantine.release(self._held.values()):
            self._connection.send(b"".join(frame(choice.remainder()) for choice in choices))
            for choice in choices:
                del self._held[choice.request.id]
                if choice.request.logprobs is not None:
                    self._scored.add(choice.request.id)

    def _withdraw(self, request_id: int) -> None:
        if self._connection and request_id not in self._held:
            self._connection.send(frame(Abort(request_id)))

    def _end(self, request_id: int, reason: FinishReason, error: ApiError | None = None) -> None:
        self._held.pop(request_id, None)
        self._fleet.backlog.remove(request_id)
        self._open.pop(request_id).finish(reason, error)


def _error(finished: Finished, choice: Choice) -> ApiError | None:
    if finished.reason in ("stop", "length"):
        return None
    cause = finished.error or "the engine ended the request"
    if finished.by_grammar:
        return ApiError(400, cause, choice.asked.grammar_field)
    return ApiError(500, cause)
