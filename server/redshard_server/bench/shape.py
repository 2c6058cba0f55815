"""The bytes that one generation step must read, from a model's config.json."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from redshard_router.settings import StartupError
from redshard_router.text.files import read_config
from redshard_server.bench.errors import BenchError
from redshard_server.bench.flags import DTYPE_BYTES
from redshard_server.models.config_file import LINEAR, ConfigFile
from redshard_server.models.families import family_of, parse_file


class Context(NamedTuple):
    """What one request attends to, in tokens."""

    own: float
    shared: int = 0
    prefix: int | None = None
    """Which prefix the shared tokens are."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    dtype: str
    weight_bytes: int
    kv_bytes: int
    """For one token in one layer."""
    windows: tuple[int, ...]
    """For each layer, how many tokens it sees. 0 is all of them."""

    def step_bytes(self, batch: Sequence[Context]) -> float:
        """The weights, each request's own KV, and each shared prefix once."""
        tokens = 0.0
        for window, layers in Counter(self.windows).items():
            reach = window or float("inf")
            prefixes: dict[int | None, float] = {}
            for own, shared, prefix in batch:
                prefixes[prefix] = max(prefixes.get(prefix, 0), min(shared, reach - own))
            tokens += layers * (sum(min(c.own, reach) for c in batch) + sum(prefixes.values()))
        return self.weight_bytes + tokens * self.kv_bytes


def read_shape(model: str, dtype: str | None) -> Shape:
    """Raises `BenchError` with the reason wherever the answer would be a guess."""
    config = _read_config(model)
    if dtype is None:
        dtype = config.dtype or config.torch_dtype
        # Servers differ over whether they narrow a float32 checkpoint.
        if dtype not in ("bfloat16", "float16"):
            raise BenchError(f"{model} has dtype {dtype}; say what the server uses with --dtype")
    hidden, (heads, kv_heads, head) = config.hidden_size, config.heads
    kv = 2 * kv_heads * head
    layer = hidden * (2 * heads * head + kv + 3 * config.intermediate_size)
    # The output matrix is read whole, and the embedding only a row at a time.
    weights = config.num_hidden_layers * layer + config.vocab_size * hidden
    size = DTYPE_BYTES[dtype]
    return Shape(
        dtype=dtype, weight_bytes=weights * size, kv_bytes=kv * size, windows=config.windows
    )


def _read_config(model: str) -> ConfigFile:
    try:
        if not (raw := read_config(_find_config(model))):
            raise BenchError(f"cannot read the config.json of {model}: it is missing or empty")
        config = parse_file(raw, model, family_of(raw, model))
    except StartupError as error:
        raise BenchError(str(error)) from error
    if raw.get("quantization_config"):
        raise BenchError(f"{model} is quantised, so its shape does not give its size")
    if config.experts:
        raise BenchError(f"{model} has experts, so what a step reads depends on their routing")
    if LINEAR in config.kinds:
        raise BenchError(f"{model} has recurrent layers, whose state each server keeps differently")
    return config


def _find_config(model: str) -> Path:
    if (folder := Path(os.path.expanduser(model))).is_dir():
        return folder / "config.json"
    missing = f"{model} is neither a folder here nor a hub model in reach; name one with --config"
    if model.startswith(("/", ".", "~")):
        raise BenchError(missing)

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub, its transports and the disk have errors of their own.
        raise BenchError(missing) from error
