"""Reads config.json, in the spellings of both old and new Transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from redshard_kernels.types import Heads
from redshard_router.settings import StartupError

T = TypeVar("T")

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "phi3": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}
"""Each family, with what Transformers assumes for it where the file is silent."""


class _File(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab: int
    hidden: int
    mlp: int
    heads: Heads
    windows: tuple[int, ...]
    """For each layer, how many tokens a token sees, itself included. 0 is all of them."""
    max_length: int
    eps: float
    rope: dict[str, Any]
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied: bool
    stacked: bool = False
    """The checkpoint stores queries, keys and values as one matrix, and the gate with `up`."""
    dtype: str | None
    plain_softmax: bool = True
    """No layer has a soft cap or sinks, which flash attention lacks."""


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path, dict[str, Any])
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise StartupError(
            f"{path}: model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    try:
        file = msgspec.convert(FAMILIES[family] | raw, _File, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}") from error
    if file.quantization_config:
        method = file.quantization_config.get("quant_method")
        raise StartupError(f"{path}: quantised checkpoints ({method}) are not supported")
    if file.hidden_act not in ("silu", "swish"):
        raise StartupError(f"{path}: hidden_act {file.hidden_act!r} is not supported")

    queries = file.num_attention_heads
    bias = file.attention_bias and family in ("llama", "qwen3")
    rope, length = _rope(file), file.max_position_embeddings
    if rope["rope_type"] == "yarn":  # Qwen's advice is to add this and leave the length alone
        length = max(length, int(rope["original_max_position_embeddings"] * rope.get("factor", 1)))
    return ModelConfig(
        vocab=file.vocab_size,
        hidden=file.hidden_size,
        mlp=file.intermediate_size,
        heads=Heads(
            queries,
            file.num_key_value_heads or queries,
            file.head_dim or file.hidden_size // queries,
        ),
        windows=_windows(file, length),
        max_length=length,
        eps=file.rms_norm_eps,
        rope=rope,
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=file.mlp_bias and family == "llama",
        head_norms=family == "qwen3",
        tied=file.tie_word_embeddings,
        stacked=family == "phi3",
        dtype=file.dtype or file.torch_dtype,
    )


def _rope(file: _File) -> dict[str, Any]:
    given = file.rope_scaling or file.rope_parameters or {}
    return {
        "rope_type": given.get("type") or "default",
        "rope_theta": file.rope_theta,
        "partial_rotary_factor": file.partial_rotary_factor,
        "original_max_position_embeddings": file.max_position_embeddings,
        **{key: value for key, value in given.items() if value is not None},
    }


def _windows(file: _File, length: int) -> tuple[int, ...]:
    window, layers = file.sliding_window or 0, range(file.num_hidden_layers)
    optional = file.model_type in ("qwen2", "qwen3")
    if window >= length or file.model_type == "llama" or (optional and not file.use_sliding_window):
        return tuple(0 for _ in layers)
    if file.layer_types:
        return tuple(window * (kind == "sliding_attention") for kind in file.layer_types)
    first = file.max_window_layers if optional else 0
    return tuple(window * (layer >= first) for layer in layers)
