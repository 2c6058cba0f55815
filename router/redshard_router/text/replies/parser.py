"""A reply's text to pieces, as it arrives."""

from redshard_router.text.replies.formats import HARMONY
from redshard_router.text.replies.harmony import read_harmony
from redshard_router.text.replies.stream import Piece, Stream, Surplus
from redshard_router.text.replies.tagged import read_tagged
from redshard_router.text.replies.terms import Terms


class ReplyParser:
    """Parses one choice. It never raises, and never takes back what it has settled."""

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

    @property
    def reasoned(self) -> bool:
        """The latest text added to the reasoning."""
        return self._stream.reasoned

    def feed(self, text: str) -> bool:
        """Return whether there are pieces to take."""
        stream = self._stream
        stream.reasoned = False
        # Nearly every token can begin no marker, and need not wake the reader.
        if (passing := stream.passing) and text and passing[1].isdisjoint(text):
            passing[0](text)
            return bool(stream.run)
        stream.text = stream.text[stream.at :] + text
        stream.at = 0
        try:
            next(self._reader, None)
        except Surplus:
            self.done = True
        if self.done:
            stream.text = ""
        return bool(stream.run)

    def flush(self) -> None:
        """Settle whatever was held back, once the reply has ended for any reason."""
        self._stream.ended = True
        self.feed("")

    def take(self) -> list[Piece]:
        """What has been settled since the last time. No two neighbours are of one kind."""
        stream = self._stream
        stream.end_run()
        pieces, stream.pieces = stream.pieces, []
        return pieces
