"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text on up to the earliest stop string, holding only a tail that could begin one.

    With `keep` it passes the stop string too, and so has no reason to hold anything back.
    """

    __slots__ = ("_begun", "_initials", "_keep", "_stops", "_tail", "matched")

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._keep = keep
        self._tail = ""
        self._begun: dict[str, int] = {}
        """How much of each stop string the tail ends in. No search need start before that."""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """Return the text that is now known to be part of the reply."""
        seen, text = len(self._tail), self._tail + piece
        if self._initials.isdisjoint(text):
            return text
        matches, begun = [], {}
        for stop in self._stops:
            if stop[0] not in text:
                continue
            start = seen - self._begun.get(stop, 0)
            if (at := text.find(stop, start)) >= 0:
                matches.append((at, stop))
            elif length := _overlap(text, stop, start):
                begun[stop] = length
        if matches:
            (at, self.matched), self._tail, self._begun = min(matches), "", {}
            return text[seen : at + len(self.matched)] if self._keep else text[:at]
        self._begun, safe = begun, len(text) - max(begun.values(), default=0)
        self._tail = text[safe:]
        return piece if self._keep else text[:safe]

    def flush(self) -> str:
        tail, self._tail, self._begun = self._tail, "", {}
        return "" if self._keep else tail


def _overlap(text: str, stop: str, start: int) -> int:
    """The length of the longest tail of `text[start:]` that begins `stop`."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) - at if at >= 0 else 0
