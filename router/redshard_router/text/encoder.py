"""Text to ids. A long text is cut between words, and its pieces are encoded on several cores."""

import re
from itertools import chain, pairwise

import tokenizers

PIECE_CHARACTERS = 2048
_MOST_PIECES = 8
_SEAM = re.compile(r"(?<=[a-z]) (?=[a-z])")
_WORDS = ("some", " plain", " words")


def _splits_before_spaces(backend: tokenizers.Tokenizer) -> bool:
    if (splitter := backend.pre_tokenizer) is None:
        return False
    apart = [part for word in _WORDS for part, _ in splitter.pre_tokenize_str(word)]
    return apart == [part for part, _ in splitter.pre_tokenize_str("".join(_WORDS))]


def _frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]] | None:
    """The special tokens before a text, and after it."""
    framed = backend.encode("".join(_WORDS))
    own = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    return (framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else None


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        self._reach = max(32, max(map(len, added), default=0) + 1)
        """How far from a seam something may begin that spans it."""
        self._frame = _frame(backend) if _splits_before_spaces(backend) else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._frame and (ids := self._in_pieces(text)):
            before, after = self._frame
            return before + ids + after if add_special_tokens else ids
        return self._each([text], add_special_tokens)[0]

    def _in_pieces(self, text: str) -> list[int] | None:
        """None for a short text, or if cutting would change the tokens around a seam."""
        count, reach = min(_MOST_PIECES, len(text) // PIECE_CHARACTERS), self._reach
        starts = (len(text) * piece // count for piece in range(1, count))
        found = (_SEAM.search(text, at, at + PIECE_CHARACTERS // 2) for at in starts)
        if not (seams := [seam.start() for seam in found if seam]):
            return None
        sides = [(text[max(0, at - reach) : at], text[at : at + reach]) for at in seams]
        pieces = [text[start:stop] for start, stop in pairwise([0, *seams, len(text)])]
        ids = self._each([*pieces, *chain(*((left, right, left + right) for left, right in sides))])
        trials = range(len(pieces), len(ids), 3)
        if any(ids[at] + ids[at + 1] != ids[at + 2] for at in trials):
            return None
        return list(chain(*ids[: len(pieces)]))

    def _each(self, texts: list[str], framed: bool = False) -> list[list[int]]:
        # Unlike `encode`, this call releases the GIL and computes no offsets.
        return [
            own.ids for own in self._backend.encode_batch_fast(texts, add_special_tokens=framed)
        ]
