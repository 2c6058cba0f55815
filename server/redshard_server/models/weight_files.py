"""Which files of a folder or a repository hold the weights that were asked for. No torch."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from redshard_router.settings import StartupError
from redshard_router.text.files import read_config

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def names_in(folder: Path) -> list[str]:
    """Repositories keep the parts of a split GGUF model one folder down."""
    paths = (*folder.glob("*.safetensors"), *folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return [str(path.relative_to(folder)) for path in paths]


def missing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def require(folder: Path, names: list[str], model: object) -> None:
    if absent := missing(folder, names):
        advice = f" or {INDEX}; pickled weights, such as pytorch_model.bin, are not read"
        raise StartupError(f"{model} lacks {some(absent)}{advice if absent == [SINGLE] else ''}")


def read_index(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Each tensor's shard, or nothing if the model is one file. `names` are those that exist."""
    try:
        listed = msgspec.convert(read_config(folder / INDEX).get("weight_map", {}), dict[str, str])
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder / INDEX}: weight_map: {error}") from error
    # Saving one file over shards, Transformers deletes them and leaves their index.
    is_stale = SINGLE in names and set(listed.values()).isdisjoint(names)
    return {} if is_stale else listed


def shards(index: dict[str, str]) -> list[str]:
    return sorted(set(index.values())) or [SINGLE]


def gguf_parts(name: str) -> list[str]:
    """All the files of a split model, given any of them. The first holds the metadata."""
    if not (split := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{split[1]}", name) for n in range(int(split[1]) or 1)]


def choose_gguf(names: Collection[str], tag: str, where: str) -> list[str]:
    """The files of the one model whose name ends in `tag`.

    Without a tag, there are none if `names` has safetensors or has no GGUF.
    """
    if not tag and any(name.endswith(".safetensors") for name in names):
        return []
    models = {
        _PART.sub("", name): name
        for name in sorted(names)
        if name.endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf", name)
    }
    ending = re.compile(rf"(^|[-._/]){re.escape(_PART.sub('', tag))}(\.gguf)?$", re.IGNORECASE)
    matching = [model for model in models if not tag or ending.search(model)]
    if len(matching) == 1:
        return gguf_parts(models[matching[0]])
    if matching:
        raise StartupError(
            f"{where} has several GGUF models; add the end of one's name, as in {where}:Q4_K_M. "
            f"They are {', '.join(matching)}"
        )
    if tag:
        raise StartupError(f"{where} has no GGUF for {tag}; it has {', '.join(models) or 'none'}")
    return []


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
