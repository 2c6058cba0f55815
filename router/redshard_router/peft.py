"""Reads a LoRA adapter in PEFT's format, and refuses one that we would not compute as PEFT does."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
from msgspec import Struct

from redshard_router.settings import StartupError
from redshard_router.text.files import read_config

CONFIG, WEIGHTS = FILES = "adapter_config.json", "adapter_model.safetensors"

_MAX_HEADER_BYTES = 100 << 20
_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")
_NOT_FOR_SERVING = frozenset(
    """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_dropout megatron_core
    peft_version qalora_group_size revision runtime_config target_modules task_type velora_config
    """.split()  # noqa: SIM905
)
"""These concern training, or say what the tensors say too. Any option unknown to us is refused."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other initialisations, such as PiSSA, also rewrite the base model's weights."""


class Matrix(Struct, frozen=True):
    dtype: str
    shape: tuple[int, int]
    data: bytearray


class Module(Struct, frozen=True):
    """Adds `scale * b @ a` to a weight."""

    a: Matrix
    b: Matrix
    scale: float


class _Options(Struct):
    peft_type: Literal["LORA"]
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True


class _Stored(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Pair(NamedTuple):
    a: _Stored
    b: _Stored
    scale: float


def short_name(module: str) -> str:
    """The same for a module in an adapter and in a checkpoint, which nest the decoder unalike."""
    return _WRAPPERS.sub("", module)


def read_adapter(folder: Path) -> dict[str, Module]:
    """By short name. It holds the interpreter's lock only briefly, so it suits a thread."""
    try:
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise StartupError(f"{folder} lacks {' and '.join(missing)}")
        options = _read_options(folder)
        with (path := folder / WEIGHTS).open("rb") as file:
            pairs = _pair_up(_read_header(file, path.stat().st_size), options)
            start = file.tell()
            return {
                name: Module(_read_matrix(file, start, a), _read_matrix(file, start, b), scale)
                for name, (a, b, scale) in sorted(pairs.items())
            }
    except OSError as error:
        raise StartupError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise StartupError(f"{folder} is damaged or incomplete: {error}") from error


def digest_of(modules: Mapping[str, Module]) -> str:
    digest = hashlib.sha256()
    for name, module in modules.items():
        for matrix in (module.a, module.b):
            digest.update(repr((name, module.scale, matrix.dtype, matrix.shape)).encode())
            digest.update(matrix.data)
    return digest.hexdigest()


def _read_options(folder: Path) -> _Options:
    config = read_config(folder / CONFIG)
    try:
        options = msgspec.convert(config, _Options)
    except msgspec.ValidationError as error:
        raise StartupError(f"{CONFIG} does not describe a LoRA adapter: {error}") from error
    for name, value in config.items():
        if value and name not in _NOT_FOR_SERVING and name not in _Options.__struct_fields__:
            raise StartupError(f"{name} is not supported; merge the adapter into the model")
    if options.init_lora_weights not in _PLAIN_STARTS:
        raise StartupError(
            f"init_lora_weights={options.init_lora_weights} needs an altered base model; "
            "save it with path_initial_model_for_weight_conversion, or merge it"
        )
    return options


def _read_header(file: BinaryIO, file_bytes: int) -> dict[str, _Stored]:
    length = int.from_bytes(file.read(8), "little")
    if length > min(_MAX_HEADER_BYTES, file_bytes):
        raise ValueError(f"{WEIGHTS} has no header")
    entries = msgspec.json.decode(file.read(length), type=dict[str, Any])
    entries.pop("__metadata__", None)
    stored = msgspec.convert(entries, dict[str, _Stored])
    end = 0
    for start, stop in sorted(tensor.data_offsets for tensor in stored.values()):
        if not end == start <= stop <= file_bytes - file.tell():
            raise ValueError(f"the tensors of {WEIGHTS} are not where its header says")
        end = stop
    return stored


def _pair_up(stored: Mapping[str, _Stored], options: _Options) -> dict[str, _Pair]:
    halves: dict[str, dict[str, _Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        if not (match := _TENSOR.fullmatch(name)) or len(tensor.shape) != 2:
            raise StartupError(f"{name} is not the lora_A or lora_B matrix of a linear layer")
        if tensor.dtype not in _BYTES:
            raise StartupError(f"{name} is stored as {tensor.dtype}, not supported")
        halves[match[1].removeprefix("base_model.model.")][match[2]] = tensor
    pairs: dict[str, _Pair] = {}
    for name, half in halves.items():
        if len(half) < 2:
            raise StartupError(f"{name} has only one of lora_A and lora_B")
        if short_name(name) in pairs:
            raise StartupError(f"{name} is adapted twice")
        rank = int(_by_pattern(options.rank_pattern, name, options.r))
        if not half["A"].shape[0] == half["B"].shape[1] == rank > 0:
            raise StartupError(f"the matrices of {name} are not of rank {rank}, as in {CONFIG}")
        alpha = _by_pattern(options.alpha_pattern, name, options.lora_alpha)
        scale = alpha / (math.sqrt(rank) if options.use_rslora else rank)
        pairs[short_name(name)] = _Pair(half["A"], half["B"], scale)
    if not pairs:
        raise StartupError(f"{WEIGHTS} holds no tensors")
    return pairs


def _by_pattern(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """A key is a regular expression for the last parts of a name, and the first match counts."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise StartupError(f"{pattern} in {CONFIG} is not a regular expression") from error
    return default


def _read_matrix(file: BinaryIO, data_start: int, stored: _Stored) -> Matrix:
    (rows, columns), (start, stop) = stored.shape, stored.data_offsets
    file.seek(data_start + start)
    data = bytearray(file.read(stop - start))
    if len(data) != rows * columns * _BYTES[stored.dtype]:
        raise ValueError("a tensor's size does not match its shape")
    return Matrix(stored.dtype, (rows, columns), data)
