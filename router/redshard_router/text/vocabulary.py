"""The tokenizer as llguidance sees it."""

from collections.abc import Collection
from pathlib import Path

from llguidance import LLTokenizer

from redshard_router.text.tokenizer import Tokenizer

# Sets of tokens that a mask takes whole, without trying each. The short ones serve a JSON string
# that is close to its maxLength, where the mask would otherwise cost twenty times the usual.
_SLICES = [r"[\x20\x0A\x0D\x09]+"] + [
    rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (*range(1, 9), 10, 12, 16, 30, "")
]
_SLICES += ["[a-z ]{1,16}", "[A-Za-z ]{1,16}"]  # likewise for a pattern such as [a-z ]{1,200}


def grammar_vocabulary(
    folder: Path, size: int | None = None, eos: Collection[int] = ()
) -> LLTokenizer:
    """Holds the GIL for up to a second. Raises ValueError for a tokenizer that it cannot read."""
    tokenizer = Tokenizer(folder)
    known = sorted(token for token in eos if token < tokenizer.size)
    return LLTokenizer(tokenizer.as_json(), size, known or None, _SLICES)
