"""Climbs towards the fastest candidate in many contests at once, the most valuable first."""

import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from redshard_server.tune.store import Key, Watch

log = logging.getLogger(__name__)

MARGIN = 0.99
"""A later candidate must take less than this share of the leader's time. The rest is noise."""


class Contest(Protocol):
    """One choice to be made."""

    key: Key
    worth: float
    """Its share of a typical step."""
    starts: list[Any]
    """The first is in use, and stays so unless another is shown to be better."""

    def neighbours(self, candidate: Any) -> Iterable[Any]: ...

    def launch(self, candidate: Any) -> object:
        """Asks for every kernel that `measure` needs, and runs none."""

    def measure(self, candidate: Any) -> float:
        """Its seconds, or infinity if it differs from the twin."""


class Compiler(Protocol):
    slots: int

    def submit(self, launch: Callable[[], object]) -> Future[None]:
        """Is done when the kernels that `launch` needs are compiled."""


class Standing:
    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        self.asked: set[Hashable] = set()
        self.seconds: dict[Hashable, float] = {}

    @property
    def urgency(self) -> float:
        """The first few candidates bring most of the gain."""
        return self.contest.worth / (1 + len(self.asked)) ** 2

    @property
    def winner(self) -> Any:
        return next(iter(self._ranking()), self.contest.starts[0])

    def untried(self, breadth: int) -> list[Any]:
        """The starts, and then what lies next to the `breadth` best that have neighbours."""
        candidates = list(self.contest.starts)
        for leader in self._ranking():
            if breadth and (near := list(self.contest.neighbours(leader))):
                candidates += near
                breadth -= 1
        return [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.asked]

    def _ranking(self) -> list[Any]:
        first = self.contest.starts[0]
        if first not in self.seconds:  # nothing has been shown to beat it yet
            return []
        sound = [c for c in dict.fromkeys([first, *self.seconds]) if self.seconds[c] < math.inf]
        leader = sound[:1]
        for candidate in sound:
            if self.seconds[candidate] < MARGIN * self.seconds[leader[0]]:
                leader = [candidate]
        return list(dict.fromkeys(leader + sorted(sound, key=self.seconds.__getitem__)))


class Search:
    def __init__(
        self,
        compiler: Compiler,
        watch: Watch,
        breadth: int,
        deadline: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.compiler, self.watch, self.breadth = compiler, watch, breadth
        self.deadline, self.clock = deadline, clock
        self.cut_short = False

    def run(self, contests: Iterable[Contest]) -> list[Standing]:
        """This thread times one candidate while the compiler works on the next ones."""
        standings = [Standing(contest) for contest in contests]
        pending: dict[Future[None], tuple[Standing, Any]] = {}
        with tqdm(desc="Tuning kernels", unit=" trials") as progress:
            while (left := self.deadline - self.clock()) > 0:
                untried = {s: rest for s in standings if (rest := s.untried(self.breadth))}
                progress.total = progress.n + len(pending) + sum(map(len, untried.values()))
                if untried and len(pending) < self.compiler.slots:
                    standing = max(untried, key=lambda s: s.urgency)
                    standing.asked.add(candidate := untried[standing][0])
                    pending[self._compile(standing.contest, candidate)] = standing, candidate
                elif not pending:
                    return standings
                elif done := wait(pending, min(left, 1), FIRST_COMPLETED).done:
                    compiled = next(future for future in pending if future in done)
                    standing, candidate = pending.pop(compiled)
                    standing.seconds[candidate] = self._time(standing.contest, candidate, compiled)
                    progress.update()
        self.cut_short = True
        return standings

    def _compile(self, contest: Contest, candidate: Any) -> Future[None]:
        return self.compiler.submit(partial(self._watched, contest.launch, contest.key, candidate))

    def _time(self, contest: Contest, candidate: Any, compiled: Future[None]) -> float:
        try:
            compiled.result()
            seconds: float = self._watched(contest.measure, contest.key, candidate)
        except Exception as error:  # Triton raises many unrelated kinds
            log.debug("%s: %s failed: %r", contest.key, candidate, error)
            return math.inf
        log.debug("%s: %s takes %.1f us", contest.key, candidate, seconds * 1e6)
        return seconds

    def _watched(self, action: Callable[[Any], Any], key: Key, candidate: Any) -> Any:
        with self.watch(f"{key} {candidate}"):
            return action(candidate)


def doubled(candidate: Any, **limits: tuple[int, int]) -> list[Any]:
    """A named tuple with each of these fields doubled or halved, within its limits."""
    return [
        candidate._replace(**{name: value})
        for name, (least, most) in limits.items()
        for value in (getattr(candidate, name) * 2, getattr(candidate, name) // 2)
        if least <= value <= most
    ]


def restaged(candidate: Any, most: int) -> list[Any]:
    stages = (candidate.stages + 1, candidate.stages - 1)
    return [candidate._replace(stages=count) for count in stages if 1 <= count <= most]
