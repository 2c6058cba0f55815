"""From MODEL, a path or a hub id, to a checkpoint on local disk."""

import glob
import os
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from redshard_router import peft
from redshard_router.settings import Settings, StartupError
from redshard_router.text.files import read_config
from redshard_server.models import weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "quantize_config.json",
    "quant_config.json",
    weight_files.INDEX,
]


def resolve(settings: Settings) -> Path:
    """A folder, a hub model's snapshot with just the files that we read, or a GGUF file."""
    model, tag = settings.model, ""
    if ":" in model and "://" not in model and not os.path.exists(model):
        model, _, tag = model.rpartition(":")
    path = Path(os.path.expanduser(model)).absolute()
    try:
        os.stat(path / "config.json")
    except PermissionError as error:
        # In a working folder that we may not enter, it can still be a hub id.
        if os.path.isabs(model) or os.path.lexists(path):
            raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except OSError:
        pass
    if os.path.isfile(path):
        if path.suffix in (".safetensors", ".json"):
            raise StartupError(f"{model} is one file of a checkpoint; name its folder")
        return path.with_name(weight_files.gguf_parts(path.name)[0])
    if os.path.isdir(path):
        return _in_folder(path, tag, model)
    is_path, is_gguf = model.startswith(("/", ".", "~")), model.endswith(".gguf")
    if is_path or (is_gguf and model.count("/") < 2):
        raise StartupError(f"{model} is not a {'file' if is_gguf else 'folder'}")
    if is_gguf:
        owner, name, tag = model.split("/", 2)
        model = f"{owner}/{name}"
    return _snapshot(replace(settings, model=model), tag)


def resolve_draft(settings: Settings) -> Path | None:
    """The same for the draft model, if one will be used."""
    if not settings.draft_model or settings.speculate == 0:
        return None
    return resolve(replace(settings, model=settings.draft_model, revision=None))


def resolve_adapter(settings: Settings, source: str) -> Path:
    """The same for an adapter, whose hub id may end in @REVISION."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # Unlike pathlib's, these raise nothing for a name that is too long or has no such user.
    if os.path.isdir(folder := os.path.expanduser(source)):
        return Path(folder).absolute()
    if os.path.exists(folder) or source.startswith(("/", ".", "~")):
        raise StartupError(f"{source} is not a folder")
    model, _, revision = source.partition("@")
    with disable_progress_bars():
        return _download(replace(settings, model=model), revision or None, list(peft.FILES))


def _in_folder(folder: Path, tag: str, model: str) -> Path:
    names = weight_files.names_in(folder)
    if weights := weight_files.choose_gguf(names, tag, model):
        return folder / weights[0]
    _require_config(folder, names, model)
    return folder


def _snapshot(settings: Settings, tag: str) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    model = settings.model
    code = ["*.py"] if settings.trust_remote_code else []
    files, silent = _ask(settings)
    with disable_progress_bars():
        folder = _download(settings, settings.revision, _SMALL_FILES, code, offline=silent)
    names = files or weight_files.names_in(folder)
    if weights := weight_files.choose_gguf(names, tag, model):
        checkpoint = folder / weights[0]
    else:
        _require_config(folder, names, model)
        weight_files.require(folder, ["tokenizer.json"], model)
        checkpoint, weights = folder, weight_files.shards(weight_files.read_index(folder, names))
    if missing := weight_files.missing(folder, weights):
        # A snapshot is named for its commit, so the weights match even if the branch has moved.
        _download(settings, folder.name, missing, offline=silent)
        weight_files.require(folder, weights, model)
    return checkpoint


def _ask(settings: Settings) -> tuple[list[str], bool]:
    """The repository's files, and whether the hub is silent, which would hang a download."""
    from huggingface_hub import constants, model_info

    patience, began = constants.HF_HUB_ETAG_TIMEOUT, time.monotonic()
    try:
        info = model_info(
            settings.model, revision=settings.revision, token=settings.hf_token, timeout=patience
        )
    except Exception:  # The download will name the cause, unless the cache answers.
        return [], time.monotonic() - began >= patience
    return [file.rfilename for file in info.siblings or ()], False


def _require_config(folder: Path, names: list[str], model: str) -> None:
    if not read_config(folder / "config.json") and set(peft.FILES) & set(names):
        raise StartupError(f"{model} is an adapter; serve its base model, with --lora-modules")
    weight_files.require(folder, ["config.json"], model)


def _download(
    settings: Settings,
    revision: str | None,
    names: list[str],
    patterns: Sequence[str] = (),
    offline: bool = False,
) -> Path:
    """Fetch those of the files that exist. Without a network, the cache answers."""
    from huggingface_hub import errors, snapshot_download

    model = settings.model
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=[*map(glob.escape, names), *patterns],
            cache_dir=settings.download_dir,
            token=settings.hf_token,
            local_files_only=offline,
        )
        return Path(folder)
    except errors.HFValidationError as error:
        raise StartupError(f"{model} is neither a folder nor a hub id") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its terms on the hub, and set HF_TOKEN to your token"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub; if it is private, set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}") from error
    except errors.LocalEntryNotFoundError as error:
        what = model if names is _SMALL_FILES else f"{', '.join(names)} of {model}"
        raise StartupError(
            f"the cache lacks {what}, and the hub did not supply it: {error.__cause__ or error}"
        ) from error
    except Exception as error:  # The transports and the disk each have errors of their own.
        raise StartupError(f"the download of {model} failed: {error}") from error
