"""Gives sequences their pages and recurrent state, from the prefix cache where it can.

The first group's pages form the cache's tree. What else belongs to a prefix, another group's page
or a recurrent state, is cached under the name that the tree gives that prefix.
"""

from typing import NamedTuple

from redshard_router.engine.pages import Name, PagePool
from redshard_router.engine.plan import Capacity
from redshard_router.engine.sequence import TOKEN_BYTES, Sequence
from redshard_router.engine.states import States


def most_pages(windows: tuple[int, ...], page_size: int, length: int) -> int:
    """What a sequence of this length cannot run without."""
    whole = -(-length // page_size)
    return sum(min(whole, -(-(w - 1) // page_size) + 1) if w else whole for w in windows)


class Hit(NamedTuple):
    tables: list[list[int]]
    name: Name
    matched: int
    """Tokens that the first group has. The others may have fewer."""


class Tables:
    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self.windows, self.size, self.caching = capacity.windows, capacity.page_size, caching
        self.pool = PagePool(capacity.pages)
        self.states = States(capacity.states, self.size, caching) if capacity.states else None
        self._labels = [bytes([group]) for group in range(len(self.windows))]
        self._switch = capacity.rope_switch

    def rope_shift(self, sequence: Sequence) -> int:
        """At its present length. Keys that were stored under another are of no use to it."""
        return self._switch if sequence.length > self._switch else 0

    def find(self, sequence: Sequence) -> Hit:
        """The longest prefix for which everything is cached. Nothing is held."""
        tokens, step = sequence.tokens[: sequence.reusable].tobytes(), self.size * TOKEN_BYTES
        names: list[Name] = [f"{self.rope_shift(sequence)}:{sequence.request.cache_root}"]
        tables: list[list[int]] = [[]]
        for at in range(0, len(tokens), step):
            if not (node := self.pool.find(names[-1], tokens[at : at + step])):
                break
            tables[0].append(node[0])
            names.append(node[1])
        for label in self._labels[1:]:
            tables.append([(self.pool.find(name, label) or (0,))[0] for name in names[1:]])
        count = len(names) - 1
        while count and (fewer := self._fallback(tables, names[count], count)) < count:
            count = fewer
        for table, window in zip(tables, self.windows, strict=True):
            behind = self._behind(window, count * self.size)
            table[:] = [0] * behind + table[behind:count]
        return Hit(tables, names[count], (len(names) - 1) * self.size)

    def fits(self, sequence: Sequence, hit: Hit, running: int, prompts: list[Sequence]) -> bool:
        """Whether all its tokens fit, while `prompts` can end and each running sequence grow."""
        holders, size = self.pool.holders, self.size
        shared = sum(holders[page] > 0 for table in hit.tables for page in table)
        needed = most_pages(self.windows, size, sequence.length) - shared
        promised = sum(max(0, -(-s.length // size) - len(s.pages)) for s in prompts)
        if needed + promised + running * len(self.windows) > self.pool.available:
            return False
        return not self.states or self.states.pool.available > 0

    def take(self, sequence: Sequence, hit: Hit) -> None:
        sequence.tables, sequence.pages, sequence.prefix = hit.tables, hit.tables[0], hit.name
        sequence.scheduled = sequence.published = len(sequence.pages) * self.size
        sequence.rope_shift = self.rope_shift(sequence)
        self.pool.hold(_held(sequence))
        if self.states:
            self.states.take(sequence, hit.matched)

    def extend(self, sequence: Sequence, stop: int) -> int:
        """Gives it pages for the tokens before `stop`. Returns where it has to stop instead."""
        if sequence.marks:
            stop = min(stop, sequence.marks[-1])
        if self._switch and not sequence.rope_shift:
            stop = min(stop, self._switch)
        wanted = -(-stop // self.size) - len(sequence.pages)
        new = range(min(wanted, self.pool.available // len(self.windows)))
        for table in sequence.tables:
            table += [self.pool.allocate() for _ in new]
        return min(stop, len(sequence.pages) * self.size)

    def settle(self, sequence: Sequence) -> None:
        """Lets go of what its next token does not see. No step may be half planned."""
        for table, window in zip(sequence.tables, self.windows, strict=True):
            start = stop = self._behind(window, sequence.scheduled - sequence.slack)
            while start and table[start - 1]:
                start -= 1
            if start < stop:
                self.pool.release(table[start:stop])
                table[start:stop] = [0] * (stop - start)
        if self.states:
            self.states.settle(sequence)

    def publish(self, sequence: Sequence, stop: int) -> None:
        """Offers the cache each full page within the first `stop` tokens."""
        while self.caching and (start := sequence.published) + self.size <= stop:
            tokens, index = sequence.tokens[start : start + self.size].tobytes(), start // self.size
            sequence.prefix = self.pool.publish(sequence.pages[index], sequence.prefix, tokens)
            for table, label in zip(sequence.tables[1:], self._labels[1:], strict=True):
                if table[index]:
                    self.pool.publish(table[index], sequence.prefix, label)
            sequence.published += self.size

    def forget(self, sequence: Sequence) -> None:
        for page in _held(sequence):
            self.pool.forget(page)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(_held(sequence))
        sequence.tables, sequence.pages = [], []
        if self.states:
            self.states.release(sequence)

    def _behind(self, window: int, position: int) -> int:
        """How many pages a token at this position sees nothing of."""
        return max(0, position - window + 1) // self.size if window else 0

    def _fallback(self, tables: list[list[int]], name: Name, count: int) -> int:
        """`count` if a sequence can start after that many pages, or else the next to try."""
        for table, window in zip(tables[1:], self.windows[1:], strict=True):
            behind = self._behind(window, count * self.size)
            if not table[count - 1]:
                return count - 1
            if 0 in table[behind:count]:
                return table.index(0, behind)
        return count - 1 if self.states and not self.states.find(name) else count


def _held(sequence: Sequence) -> list[int]:
    return [page for table in sequence.tables for page in table if page]
