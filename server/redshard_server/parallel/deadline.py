"""Notices a hung GPU or collective, whose process still sends its heartbeat."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from redshard_router.engine.plan import PendingStep, StepResult
from redshard_server.parallel.channel import SILENT_SECONDS

_LEAST_SHARE = 1 / 12


class Deadline:
    def __init__(self, timeout: float, step_tokens: int, lost: Callable[[str], None]) -> None:
        """The largest step may take the whole `timeout`, and a smaller one less."""
        least = max(timeout * _LEAST_SHARE, min(timeout, SILENT_SECONDS))
        self._least, self._per_token = least, (timeout - least) / step_tokens
        self._tokens: deque[int] = deque()
        self._since = 0.0
        threading.Thread(target=self._watch, args=[lost], daemon=True).start()

    def begin(self, tokens: int) -> None:
        if not self._tokens:
            self._since = time.monotonic()
        self._tokens.append(tokens)

    def end(self) -> None:
        self._since = time.monotonic()
        self._tokens.popleft()

    def _watch(self, lost: Callable[[str], None]) -> None:
        while True:
            time.sleep(self._least / 10)
            allowed = self._least + self._per_token * (tokens := sum(self._tokens.copy()))
            if tokens and time.monotonic() - self._since > allowed:
                return lost(f"the ranks have not finished a step in {allowed:.0f} s")


class Timed(NamedTuple):
    pending: PendingStep
    deadline: Deadline

    def result(self) -> StepResult:
        result = self.pending.result()
        self.deadline.end()
        return result
