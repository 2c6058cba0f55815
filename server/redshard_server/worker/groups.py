"""Sorts attention layers into groups that each have a page table, so that windows free pages.

A page holds one group's layers. All groups are about equally deep, so they draw on one pool.
"""

from collections import Counter
from collections.abc import Sequence

_MOST_GROUPS = 8


class Groups:
    def __init__(self, whole: Sequence[int], own: Sequence[int]) -> None:
        """Takes the windows of the whole model's attention layers, and of this stage's."""
        layers = Counter(sorted(whole))

        def groups(depth: int) -> dict[int, int]:
            return {window: -(-count // depth) for window, count in layers.items()}

        def cost(depth: int) -> tuple[bool, int, int]:
            count = sum(groups(depth).values())
            return count > _MOST_GROUPS, count * depth, count

        counts = groups(min(range(1, len(whole) + 1), key=cost))
        self.windows = [window for window, count in counts.items() for _ in range(count)]
        self.kept = (0, *self.windows[1:])
        """As `Capacity.windows`. The first group names prefixes, so it keeps every page."""
        self.places: list[tuple[int, int]] = []
        """Each own layer's group, and its place in that group's pages."""
        seen = Counter[int]()
        for window in own:
            place, turn = divmod(seen[window], counts[window])
            self.places.append((self.windows.index(window) + turn, place))
            seen[window] += 1
        self.depth = 1 + max((place for _, place in self.places), default=0)
