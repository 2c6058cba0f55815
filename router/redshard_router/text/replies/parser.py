"""A reply's text to pieces, as it arrives."""

from itertools import groupby
from operator import attrgetter

from redshard_router.text.replies.formats import HARMONY
from redshard_router.text.replies.harmony import read_harmony
from redshard_router.text.replies.stream import Piece, Stream, Surplus
from redshard_router.text.replies.tagged import read_tagged
from redshard_router.text.replies.terms import Terms


class ReplyParser:
    """Parses one choice. It never raises, and never takes back what it has returned."""

    __slots__ = ("_reader", "_stream", "done")

    def __init__(self, terms: Terms) -> None:
        self._stream = Stream(parallel=terms.parallel)
        read = read_harmony if terms.form.calls == HARMONY else read_tagged
        self._reader = read(self._stream, terms)
        self.done = False
        """A second call began where one was allowed. The rest is ignored, and need not be made."""

    @property
    def calls(self) -> int:
        """How many calls have started."""
        return self._stream.calls

    def feed(self, text: str) -> list[Piece]:
        """The pieces that this text settles."""
        stream = self._stream
        stream.text = stream.text[stream.at :] + text
        stream.at = 0
        try:
            next(self._reader, None)
        except Surplus:
            self.done = True
        if self.done:
            stream.text = ""
        pieces, stream.pieces = stream.pieces, []
        return pieces if len(pieces) < 2 else merged(pieces)

    def flush(self) -> list[Piece]:
        """Whatever was held back, once the reply has ended for any reason."""
        self._stream.ended = True
        return self.feed("")


def merged(pieces: list[Piece]) -> list[Piece]:
    """Joins neighbours of one kind. Calls are never neighbours, since each has arguments."""
    return [
        Piece(kind, "".join([piece.text for piece in run]))
        for kind, run in groupby(pieces, attrgetter("kind"))
    ]
