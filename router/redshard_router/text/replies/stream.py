"""Reading text that is still arriving.

Readers are generators that yield when they need more text. They decide nothing until the text
settles it, so what they produce cannot depend on how the text was split. Whatever they consume
is either sent on at once or kept; kept text is dropped once it proves to be framing, and spilled
into the content if it does not.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Literal, TypeVar

from msgspec import Struct

_T = TypeVar("_T")
Reader = Generator[None, None, _T]
Sink = Callable[[str], None]
Kind = Literal["reasoning", "content", "call", "arguments"]

_SPACES = re.compile(r"[ \t\r\n]*")


class Piece(Struct, frozen=True, gc=False):
    """A part of a reply. `text` is never empty.

    A `call` starts a call and holds the tool's whole name. The `arguments` that follow it, with
    nothing in between, add up to its arguments as JSON text.
    """

    kind: Kind
    text: str


class Malformed(Exception):
    """What began like a call does not go on like one."""


class Surplus(Exception):
    """A second call has begun where only one is wanted."""


class Stream:
    def __init__(self, *, parallel: bool) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.kept: list[str] = []
        self.passing: tuple[Sink, frozenset[str]] | None = None
        """While `until` waits and holds nothing back: its sink, and its markers' first letters."""
        self.pieces: list[Piece] = []
        self.run: list[str] = []
        """The texts of the next piece, which may still grow."""
        self.kind: Kind = "content"
        self.reasoned = False
        self.calls = 0
        self.parallel = parallel

    @property
    def exhausted(self) -> bool:
        return self.ended and self.at == len(self.text)

    def until(self, sink: Sink, *markers: str) -> Reader[str]:
        """Send on the text before the first marker, and return that unconsumed; "" at the end."""
        whole, whole_or_begun, initials = _patterns(markers)
        while True:
            text, at = self.text, self.at
            found = (whole if self.ended else whole_or_begun).search(text, at)
            self.at = end = found.start() if found else len(text)
            if end > at:
                sink(text[at:end])
            if found and not found.lastindex:
                return found[0]
            if self.ended:
                return ""
            self.passing = None if found else (sink, initials)
            yield
            self.passing = None

    def read(self, *markers: str) -> Reader[str]:
        """Keep and return the text before the first marker."""
        first = len(self.kept)
        yield from self.until(self.kept.append, *markers)
        return "".join(self.kept[first:])

    def peek(self, *markers: str) -> Reader[str]:
        """The marker that comes next, or ""."""
        whole, whole_or_begun, _ = _patterns(markers)
        while not self.ended:
            found = whole_or_begun.match(self.text, self.at)
            if self.at < len(self.text) and not (found and found.lastindex):
                break
            yield
        found = whole.match(self.text, self.at)
        return found[0] if found else ""

    def accept(self, *markers: str) -> Reader[str]:
        """Keep and return the marker that comes next, or ""."""
        marker = yield from self.peek(*markers)
        self.kept.append(self.skip(marker))
        return marker

    def ends_within(self, marker: str) -> bool:
        """Whether the reply was cut off in a marker that `accept` did not find. If so, skip it."""
        if is_cut := self.ended and marker.startswith(self.text[self.at :]):
            self.at = len(self.text)
        return is_cut

    def expect(self, marker: str) -> Reader[None]:
        if not (yield from self.accept(marker)):
            raise Malformed

    def spaces(self) -> Reader[None]:
        """Keep any white space that comes next."""
        while True:
            if found := _SPACES.match(self.text, self.at):
                self.kept.append(self.skip(found[0]))
            if self.at < len(self.text) or self.ended:
                return
            yield

    def skip(self, marker: str) -> str:
        self.at += len(marker)
        return marker

    def drop(self) -> str:
        """Forget the kept text, and return it."""
        kept = "".join(self.kept)
        self.kept.clear()
        return kept

    def spill(self) -> None:
        if kept := self.drop():
            self.content(kept)

    def reasoning(self, text: str) -> None:
        self._send("reasoning", text)
        self.reasoned = True

    def content(self, text: str) -> None:
        self._send("content", text)

    def arguments(self, text: str) -> None:
        self._send("arguments", text)

    def call(self, name: str) -> None:
        """Commit to a call. What was kept was its framing."""
        if self.calls and not self.parallel:
            raise Surplus
        self.calls += 1
        self.drop()
        self._send("call", name)

    def end_run(self) -> None:
        if self.run:
            self.pieces.append(Piece(self.kind, "".join(self.run)))
            self.run.clear()

    def _send(self, kind: Kind, text: str) -> None:
        """Two calls never share a run, since each has arguments."""
        if kind != self.kind:
            self.end_run()
            self.kind = kind
        self.run.append(text)


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], frozenset[str]]:
    """One finds the longest marker. The next first tries an unfinished one, setting a group."""
    whole = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True) if marker]
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    begun = [rf"{re.escape(start)}\Z()" for start in sorted(starts)]
    return (
        re.compile("|".join(whole) or "(?!)"),
        re.compile("|".join(begun + whole) or "(?!)"),
        frozenset(marker[:1] for marker in markers),
    )
