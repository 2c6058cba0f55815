"""A pool of KV pages, or of slots for recurrent state, which is also their prefix cache."""

from collections import OrderedDict
from itertools import count

Name = int | str
"""Stands for a prefix. An empty prefix is named by its cache salt."""


class PagePool:
    """Every page is free, held by sequences, or idle: cached and evictable.

    The cache is a radix tree with one page to a node. A node's key is its parent's name and its
    own tokens, so a hit is exact, with no hash to collide. Names are never reused: a node that
    outlives its parent cannot be reached, and ages out.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.holders = [0] * (pages + 1)
        self.shared = 0
        """Holds on pages, beyond the first on each."""
        self.free = list(range(pages, 0, -1))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self._nodes: dict[tuple[Name, bytes], tuple[int, int]] = {}
        self._keys: dict[int, tuple[Name, bytes]] = {}
        self._names = count()

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def find(self, parent: Name, tokens: bytes) -> tuple[int, int] | None:
        """A cached page, which is not held, and the longer prefix's name."""
        return self._nodes.get((parent, tokens))

    def publish(self, page: int, parent: Name, tokens: bytes) -> int:
        """Caches a full page, unless an equal one is cached. Returns the longer prefix's name."""
        key = (parent, tokens)
        if key not in self._nodes:
            self._nodes[key] = (page, next(self._names))
            self._keys[page] = key
        return self._nodes[key][1]

    def forget(self, page: int) -> None:
        """Takes a held page out of the cache."""
        if (key := self._keys.pop(page, None)) is not None:
            del self._nodes[key]

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            if self.holders[page]:
                self.shared += 1
            else:
                del self.idle[page]
            self.holders[page] += 1

    def allocate(self) -> int:
        page = self.free.pop() if self.free else self.idle.popitem(last=False)[0]
        self.forget(page)
        self.holders[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self.holders[page] -= 1
            if self.holders[page]:
                self.shared -= 1
            elif page in self._keys:
                self.idle[page] = None
            else:
                self.free.append(page)
