"""What a GGUF file's metadata says of text, in the forms of the files that it was made from."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from redshard_router.settings import StartupError
from redshard_router.text.gguf_header import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_TURN_ENDS = {
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>",
    "<end_of_turn>",
}  # fmt: skip
"""GGUF keeps one of a model's EOS ids. The others are known by their spelling."""
_SAMPLING = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}  # fmt: skip


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. The file holds only a name for this."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is a token is not built by merges."""
    bos: bool = False
    """Where the file is silent."""
    composed: bool = False
    """Text is put in Unicode's form NFC."""


_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _pattern(word: str, digits: int, after_marks: str = "") -> tuple[str]:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
    return (rf"{word}|\p{{N}}{{1,{digits}}}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+",)


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting(_pattern(_WORD, 3), whole_words=True, bos=True),
        "dbrx smaug-bpe": _Splitting(_pattern(_WORD, 3)),
        "qwen2 deepseek-r1-qwen": _Splitting(_pattern(_WORD, 1), composed=True),
        "tekken": _Splitting(_pattern(_CASED_WORD, 1, "/"), whole_words=True, bos=True),
        "gpt-4o": _Splitting(_pattern(f"(?:{_CASED_WORD}){_ENDINGS}?", 3, "/")),
    }.items()
    for name in names.split()
}


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    tokens, key = metadata["tokenizer.ggml.tokens"], "tokenizer.chat_template"
    config: dict[str, Any] = {
        f"{name}_token": tokens[token]
        for name, spelt in _NAMED.items()
        if 0 <= (token := metadata.get(f"tokenizer.ggml.{spelt}_token_id", -1)) < len(tokens)
    }
    keys = {"default": key} | {name: f"{key}.{name}" for name in metadata.get(f"{key}s", ())}
    templates = [{"name": n, "template": metadata[k]} for n, k in keys.items() if k in metadata]
    return config | {"chat_template": templates}


def generation_config(metadata: Metadata) -> dict[str, Any]:
    stated = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    eos = [token for token in stated if token is not None]
    eos += [token for token, text, _ in _tokens(metadata, _CONTROL) if text in _TURN_ENDS]
    sampling = {ours: metadata.get(f"general.sampling.{its}") for ours, its in _SAMPLING.items()}
    return sampling | {"eos_token_id": eos}


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    texts, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    size = len(kinds)
    while size and kinds[size - 1] == _UNUSED:  # these only pad the embedding
        size -= 1
    vocabulary = {text: token for token, text in enumerate(texts[:size])}
    builders = {"gpt2": _byte_level, "llama": _sentencepiece}
    if (model := metadata["tokenizer.ggml.model"]) not in builders:
        raise StartupError(f"{metadata.path}: tokenizers of type {model!r} are not supported")
    backend, bos = builders[model](metadata, vocabulary)

    # Phi-3's own tokens swallow the space after them, which the file does not record.
    swallows = model == "llama" and metadata["general.architecture"] == "phi3"
    added = [
        AddedToken(
            text,
            special=kind != _USER_DEFINED,
            normalized=False,
            rstrip=swallows and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for _, text, kind in _tokens(metadata, _UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    backend.add_tokens(added)
    if metadata.get("tokenizer.ggml.add_bos_token", bos):
        first = metadata["tokenizer.ggml.bos_token_id"]
        backend.post_processor = TemplateProcessing("BOS $A", special_tokens=[("BOS", first)])
    return backend


def _tokens(metadata: Metadata, *wanted: int) -> list[tuple[int, str, int]]:
    both = zip(
        metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=False
    )
    return [(token, text, kind) for token, (text, kind) in enumerate(both) if kind in wanted]


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    if (name := metadata["tokenizer.ggml.pre"]) not in _SPLITTINGS:
        raise StartupError(
            f"{metadata.path}: the pre-tokenizer {name!r} is not supported; these are: "
            + ", ".join(_SPLITTINGS)
        )
    how = _SPLITTINGS[name]
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=how.whole_words))
    if how.composed:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in how.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, how.bos


def _sentencepiece(metadata: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours that make the piece of highest score."""
    scores = metadata["tokenizer.ggml.scores"]
    merges = [
        (piece[:cut], piece[cut:])
        for _, piece, _ in sorted(_tokens(metadata, _NORMAL), key=lambda t: -scores[t[0]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next((text for _, text, _ in _tokens(metadata, _UNKNOWN)), None)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    steps: list[Any] = [normalizers.Replace(" ", "▁")]
    undone: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.insert(0, normalizers.Prepend("▁"))
        undone.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(steps), decoders.Sequence(undone)
    return backend, True
