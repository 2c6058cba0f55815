"""Chooses a replica for a prompt: the one that has most of it cached, unless that is too busy.

The engines do not report their caches. What each holds is inferred from what it was sent, so a
wrong guess costs a prefill and nothing else.
"""

import time
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from redshard_router.messages import Request

BUSIER = 1.25
SLACK = 8
"""A replica is too busy once it has this many more requests than BUSIER times the idlest one's.

The slack is divided among the prompts that have used the prefix. So a conversation stays with its
history, while a system prompt, which is worth computing once on each replica, spreads at once."""


class SeenPrefixes:
    """The prefixes sent to one replica, as many as its pool could hold."""

    def __init__(self) -> None:
        self.pages = 0
        self.last_used = 0.0
        self._uses: OrderedDict[int, int] = OrderedDict()

    def match(self, prefixes: Sequence[int]) -> tuple[int, int]:
        """How many of a prompt's pages it has, and how many prompts have used the last of them."""
        pages = bisect_left(prefixes, True, key=lambda prefix: prefix not in self._uses)
        return pages, self._uses[prefixes[pages - 1]] if pages else 1

    def add(self, prefixes: Sequence[int]) -> None:
        self.last_used, uses = time.monotonic(), self._uses
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
            uses[prefix] = uses.pop(prefix, 0) + 1
        while len(uses) > self.pages:
            uses.popitem(last=False)

    def clear(self) -> None:
        self._uses.clear()


class Target(Protocol):
    seen: SeenPrefixes

    @property
    def load(self) -> int:
        """Its open choices."""


Chosen = TypeVar("Chosen", bound=Target)


def route(request: Request, page_size: int, targets: Sequence[Chosen]) -> Chosen:
    prefixes = _prefixes(request, page_size)
    allowed = BUSIER * min(target.load for target in targets)

    def merit(target: Chosen) -> tuple[bool, int, int, float]:
        pages, uses = target.seen.match(prefixes)
        return target.load <= allowed + SLACK / uses, pages, -target.load, -target.seen.last_used

    chosen = max(targets, key=merit)
    chosen.seen.add(prefixes)
    return chosen


def _prefixes(request: Request, page_size: int) -> list[int]:
    """A hash of the prompt up to the end of each full page."""
    tokens = array("i", request.prompt)
    data, step, name = tokens.tobytes(), page_size * tokens.itemsize, hash(request.cache_root)
    ends = range(step, len(data) + 1, step)
    return [name := hash((name, data[end - step : end])) for end in ends]
