"""Which of a folder's or a repository's GGUF files make up the model that was asked for."""

import re
from collections.abc import Collection

from redshard_router.settings import StartupError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def parts(name: str) -> list[str]:
    """All the files of a split model, given any of them. The first holds the metadata."""
    if not (split := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{split[1]}", name) for n in range(int(split[1]) or 1)]


def choose(names: Collection[str], tag: str, where: str) -> list[str]:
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
        return parts(models[matching[0]])
    if matching:
        raise StartupError(
            f"{where} has several GGUF models; add the end of one's name, as in {where}:Q4_K_M. "
            f"They are {', '.join(matching)}"
        )
    if tag:
        raise StartupError(f"{where} has no GGUF for {tag}; it has {', '.join(models) or 'none'}")
    return []
