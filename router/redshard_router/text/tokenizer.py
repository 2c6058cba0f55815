"""The checkpoint's tokenizer: text to ids, and each id to the bytes that it stands for."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from redshard_router.settings import StartupError
from redshard_router.text.encoder import Encoder
from redshard_router.text.files import read_config, read_text
from redshard_router.text.gguf_header import read_header
from redshard_router.text.gguf_text import build_tokenizer, tokenizer_config

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Never changed after loading, so any number of threads may encode at once."""

    def __init__(self, folder: Path) -> None:
        """`folder` may be a GGUF file."""
        self._backend, self.config = _from_gguf(folder) if folder.is_file() else _load(folder)
        self._encoder = Encoder(self._backend)
        vocabulary = self._backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        self.named_tokens = _named_tokens(self.config)
        """`bos_token`, `eos_token` and the like, as text."""
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset(token for token in added if added[token].special)
        self.token_bytes = TokenBytes(self._backend, skip_special=True)
        self.all_token_bytes = TokenBytes(self._backend, skip_special=False)

    def token_bytes_showing(self, shown: Iterable[int]) -> "TokenBytes":
        """As `token_bytes`, except that these special tokens are spelt out."""
        table = TokenBytes(self._backend, skip_special=True)
        table.update({token: self.all_token_bytes[token] for token in shown})
        return table

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._encoder.encode(text, add_special_tokens)

    def encode_with_spans(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Each id, with the range of characters that it comes from."""
        [encoding] = self._backend.encode_batch([text])
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def decode(self, ids: list[int]) -> str:
        """A whole text, special tokens included."""
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def spelling(self, token: int) -> str:
        """As the vocabulary writes it."""
        return self._backend.id_to_token(token) or ""

    def label(self, token: int) -> str:
        """A token's text, or its bytes in OpenAI's notation where they are no text alone."""
        data = self.all_token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def as_json(self) -> str:
        text: str = self._backend.to_str()
        return text

    def named_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return None if text is None else self._backend.token_to_id(text)


class TokenBytes(dict[int, bytes]):
    """What each token adds in the middle of a text, worked out on first use.

    Ids that the tokenizer does not know add nothing.
    """

    def __init__(self, backend: tokenizers.Tokenizer, *, skip_special: bool) -> None:
        self._backend = backend
        self._alphabet = _byte_alphabet() if _is_byte_level(backend.decoder) else {}
        self._byte_fallback = getattr(backend.model, "byte_fallback", False)
        for token, added in backend.get_added_tokens_decoder().items():
            if added.special and skip_special:
                self[token] = b""
            elif added.special or self._alphabet:
                self[token] = added.content.encode()

    def __missing__(self, token: int) -> bytes:
        spelling = self._backend.id_to_token(token) or ""
        if self._alphabet and all(letter in self._alphabet for letter in spelling):
            data = bytes(self._alphabet[letter] for letter in spelling)
        elif self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            data = bytes.fromhex(byte[1])
        else:
            # Decoders strip a text's first space, so read the token where it stands second.
            once, twice = self._backend.decode([token]), self._backend.decode([token, token])
            data = twice[len(once) :].encode()
        self[token] = data
        return data


def _is_byte_level(decoder: decoders.Decoder | None) -> bool:
    """Asked by example, since the byte-level step may be one of a sequence."""
    return decoder is not None and decoder.decode(["Ã", "©"]) == "é"


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible byte as itself, and the rest from U+0100 up."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in letters if ord(letter) < 256]
    hidden = sorted(set(range(256)).difference(visible))
    return dict(zip(letters, visible + hidden, strict=True))


def _from_gguf(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    metadata, _ = read_header(path)
    try:
        return build_tokenizer(metadata), tokenizer_config(metadata)
    except StartupError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"the tokenizer in {path} is damaged: {error}") from error


def _load(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    config = read_config(folder / "special_tokens_map.json")
    config |= read_config(folder / "tokenizer_config.json")
    source = read_text(path := folder / "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} is not a tokenizer: {error}") from error
    backend.no_truncation()
    backend.no_padding()

    # Some checkpoints list their newest tokens in the config alone.
    for _, added in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda i: int(i[0])):
        if backend.token_to_id(added["content"]) is None:
            fields = {name: added[name] for name in _ADDED_TOKEN_FIELDS if name in added}
            backend.add_tokens([tokenizers.AddedToken(**fields)])

    # For Llama's SentencePiece tokenizers the config, not tokenizer.json, says where a space is
    # put before the text: nowhere, at the start, or after each special token too.
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(backend.model, "byte_fallback", False):
        scheme = "always" if config.get("legacy") else "first"
        if config.get("add_prefix_space") is False:
            scheme = "never"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return backend, config


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {}
    for name, value in config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            named[name] = text
    return named
