"""Finds the request that keeps killing the engine, so that it can fail alone.

Each death counts against every choice that was in the engine, and progress wipes the count.
Suspects return a few at a time beside the others, and one that is caught again returns alone.
"""

import time
from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

from redshard_router.api.choice import Choice

SUSPECT, ALONE, GUILTY = 2, 3, 4
"""Counts of deaths."""
PROGRESS_TOKENS = 32


class _Record(NamedTuple):
    deaths: int
    tokens: int
    """How long the output was at the last of them."""
    when: float


Records = WeakKeyDictionary[Choice, _Record]


class Quarantine:
    """Of one replica. The records are all replicas', so a count follows a choice that moves."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._on_trial: list[Choice] = []
        self._places = 1

    @property
    def isolating(self) -> bool:
        return any(not c.ended and self._deaths(c) == ALONE for c in self._on_trial)

    def suspects(self, choice: Choice) -> bool:
        return self._deaths(choice) >= SUSPECT

    def blame(self, running: Collection[Choice]) -> Choice | None:
        """Count a death, and return its cause if that is now known."""
        crowded = sum(map(self.suspects, running)) > 1
        self._on_trial, self._places, now = [], 1, time.monotonic()
        for choice in running:
            deaths = min(self._deaths(choice) + 1, SUSPECT if crowded else GUILTY)
            if deaths == GUILTY:
                self._records.clear()
                return choice
            self._records[choice] = _Record(deaths, len(choice.output), now)
        return None

    def release(self, held: Collection[Choice]) -> list[Choice]:
        """Those that may go to the engine now."""
        on_trial = [c for c in self._on_trial if not c.ended and self._deaths(c)]
        self._places += len(self._on_trial) - len(on_trial)
        self._on_trial = on_trial
        if self.isolating:
            return []
        suspects = [choice for choice in held if self.suspects(choice)]
        suspects.sort(key=lambda c: (self._deaths(c), self._records[c].when), reverse=True)
        on_trial += (returning := suspects[: self._places - len(on_trial)])
        if returning and self._deaths(returning[0]) == ALONE:
            return returning
        return returning + [choice for choice in held if not self.suspects(choice)]

    def _deaths(self, choice: Choice) -> int:
        record = self._records.get(choice)
        recent = record and len(choice.output) < record.tokens + PROGRESS_TOKENS
        return record.deaths if record and recent else 0
