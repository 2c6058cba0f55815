"""A text that is encoded in pieces gets the ids that it would get whole."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from redshard_router.text import encoder
from redshard_router.text.encoder import Encoder
from tests.text.checkpoints import SMOLLM, hub_tokenizer, write_sentencepiece

PARTS = [" the", " cat", "s", " x", "'ll", " ", "\n", "123", ".", "é", "世界", "The", "<|im_end|>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
CHANGES = {
    "none": {},
    "framed": {
        "post_processor": processors.TemplateProcessing(
            "A A $A B", special_tokens=[("A", 1), ("B", 2)]
        )
    },
    "stripping": {"normalizer": normalizers.Strip()},
    "prefixing": {"normalizer": normalizers.Prepend("x")},
    "spaces trail": {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(r"\S+ ?"), "isolated"), BYTES]
        )
    },
    "unsplit": {"pre_tokenizer": BYTES},
}


def count_cut(backend, monkeypatch):
    """Checks many texts, and returns how many of them were encoded in pieces."""
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 64)
    ours, rng, cut = Encoder(backend), random.Random(0), 0
    for length in range(0, 400, 4):
        text = "".join(rng.choices(PARTS, k=length))
        for framed in (False, True):
            assert ours.encode(text, framed) == backend.encode(text, add_special_tokens=framed).ids
        cut += bool(ours._frame and ours._in_pieces(text))
    return cut


@pytest.mark.parametrize("change", CHANGES)
def test_pieces_are_used_only_where_they_change_nothing(change, monkeypatch):
    backend = Tokenizer.from_file(str(hub_tokenizer(SMOLLM) / "tokenizer.json"))
    for name, value in CHANGES[change].items():
        setattr(backend, name, value)
    assert (count_cut(backend, monkeypatch) > 50) == (change in ("none", "framed"))


def test_added_tokens_may_span_or_swallow_a_space(monkeypatch):
    backend = Tokenizer.from_file(str(hub_tokenizer(SMOLLM) / "tokenizer.json"))
    backend.add_tokens([AddedToken("the cat"), AddedToken("cats", rstrip=True), "x the"])
    assert count_cut(backend, monkeypatch) > 10


def test_sentencepiece_is_left_whole(tmp_path, monkeypatch):
    backend = Tokenizer.from_file(str(write_sentencepiece(tmp_path) / "tokenizer.json"))
    assert count_cut(backend, monkeypatch) == 0
