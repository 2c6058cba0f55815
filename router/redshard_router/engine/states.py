"""Slots for recurrent state, and the copies of them that let a cached prefix be reused.

A state cannot be wound back, so a prefix is reusable only where a copy was taken at its end. A
prompt's chunk is made to end where a later request is likely to branch off: where this one left
the cache's tree, and just before its own end.
"""

from redshard_router.engine.pages import Name, PagePool
from redshard_router.engine.sequence import Sequence

MIN_PAGES = 16
"""A copy costs the prompt one more step, so it must save computing this many pages."""
MARGIN = 8
"""A chat template rewrites a prompt's last few tokens in the next turn."""


class States:
    def __init__(self, slots: int, page_size: int, caching: bool) -> None:
        self.pool, self.size, self.caching = PagePool(slots), page_size, caching
        self._copies: list[tuple[int, int]] = []

    def find(self, name: Name) -> int:
        return (self.pool.find(name, b"") or (0,))[0]

    def take(self, sequence: Sequence, matched: int) -> None:
        """The worker starts a sequence with nothing cached from a blank state."""
        if source := self.find(sequence.prefix):
            self.pool.hold([source])
            self.pool.release([source])  # which makes it the last to be evicted
        sequence.state = self.pool.allocate()
        if source:
            self._copies.append((source, sequence.state))
        marks, end = [sequence.scheduled], (sequence.length - MARGIN) // self.size * self.size
        for mark in (matched, end) if self.caching else ():
            if mark - marks[-1] >= MIN_PAGES * self.size:
                marks.append(mark)
        sequence.marks = marks[:0:-1]

    def settle(self, sequence: Sequence) -> None:
        if sequence.marks and sequence.marks[-1] == sequence.scheduled:
            sequence.marks.pop()
            if self.pool.available and not self.find(sequence.prefix):
                slot = self.pool.allocate()
                self.pool.publish(slot, sequence.prefix, b"")
                self.pool.release([slot])
                self._copies.append((sequence.state, slot))

    def release(self, sequence: Sequence) -> None:
        self.pool.release([sequence.state])

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies
