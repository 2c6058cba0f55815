"""How the checkpoint asks to be sampled, and which tokens end its replies."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from redshard_router.settings import StartupError
from redshard_router.text.files import read_config
from redshard_router.text.gguf_header import read_header
from redshard_router.text.gguf_text import generation_config
from redshard_router.text.tokenizer import Tokenizer


class GenerationDefaults(Struct, frozen=True):
    """What applies where a request is silent. The names are those of generation_config.json."""

    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    eos_token_id: frozenset[Annotated[int, Meta(ge=0)]] = frozenset()
    """Every id that the generation config, the model config or the tokenizer calls EOS."""


def load_defaults(
    folder: Path, tokenizer: Tokenizer, *, only_eos: bool = False
) -> GenerationDefaults:
    if folder.is_file():
        generation = generation_config(read_header(folder)[0])
    else:
        generation = read_config(folder / "generation_config.json")
    model = read_config(folder / "config.json")
    fields = {name: value for name, value in generation.items() if value is not None}
    if generation.get("do_sample") is False:
        fields["temperature"] = 0.0
    if only_eos:
        fields.clear()
    fields["eos_token_id"] = [
        *_as_list(generation.get("eos_token_id")),
        *_as_list(model.get("eos_token_id")),
        *_as_list(tokenizer.named_id("eos_token")),
    ]
    try:
        return msgspec.convert(fields, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"the generation config in {folder} is invalid: {error}") from error


def _as_list(ids: Any) -> list[Any]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
