"""Reading a checkpoint's small files, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any

from redshard_router.settings import StartupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        broken = isinstance(error, FileNotFoundError) and path.is_symlink()
        why = f"it links to {path.readlink()}, which is missing" if broken else error.strerror
        raise StartupError(f"cannot read {path}: {why}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text") from error


def read_config(path: Path) -> dict[str, Any]:
    """The JSON object in a file. A file that the checkpoint lacks counts as empty."""
    if not os.path.lexists(path):
        return {}
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return config
