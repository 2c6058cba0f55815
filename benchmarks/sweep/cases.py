"""The servers that are timed, the most telling first. Layers have real widths, but are few."""

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Case:
    config: Config
    bits: float = 16
    """For each weight of the matrices that the format covers, with its share of the scales."""
    flags: tuple[str, ...] = ()
    gguf: str | None = None
    adapters: int = 0
    features: bool = False
    """Request features and dialects are timed on it too."""
    disguise: Config = field(default_factory=dict)
    """Makes it a family that has the same tensors, but no native code."""


def _shape(
    family: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int], **more: Any
) -> Config:
    return {
        "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden,
        "intermediate_size": inner, "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1], "head_dim": heads[2],
        "vocab_size": 8192,  # a real head would outweigh so few layers
        "max_position_embeddings": 4096, "dtype": "bfloat16", "tie_word_embeddings": False,
        "eos_token_id": 0, "bos_token_id": None,
    } | more  # fmt: skip


_1B = _shape("llama", 16, 2048, 8192, (32, 8, 64), vocab_size=128256)
_8B = _shape("llama", 6, 4096, 14336, (32, 8, 128))
_OSS = _shape("gpt_oss", 6, 2880, 2880, (64, 8, 64), num_local_experts=32)
_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}


def _quantised(method: str, config: Config = _8B, **options: Any) -> Config:
    return config | {"quantization_config": {"quant_method": method} | options}


CASES = {
    "qwen3-moe": Case(_shape("qwen3_moe", 4, 2048, 6144, (32, 4, 128))),
    "llama-1b": Case(_1B, features=True),
    "llama-8b": Case(_8B, adapters=8),
    "q4_k_m": Case(_8B, 4.85, gguf="Q4_K_M"),
    "gpt-oss": Case(_quantised("mxfp4", _OSS), 4.25),
    "gemma3": Case(_shape("gemma3_text", 6, 2560, 10240, (8, 4, 256), sliding_window=1024)),
    "phi3": Case(_shape("phi3", 4, 3072, 8192, (32, 32, 96))),
    "gptq": Case(_quantised("gptq", bits=4, group_size=128, sym=True), 4.125),
    "fallback": Case(_1B, disguise={"model_type": "granite", "attention_multiplier": 0.125}),
    "qwen3.5": Case(_shape("qwen3_5_text", 4, 2560, 9216, (16, 4, 256))),
    "awq": Case(_quantised("awq"), 4.156),
    "fp8": Case(_quantised("fp8", weight_block_size=[128, 128]), 8),
    "act-order": Case(_quantised("gptq", bits=4, group_size=128, sym=True, desc_act=True), 4.125),
    "q8_0": Case(_8B, 8.5, gguf="Q8_0"),
    "int8-cache": Case(_8B, flags=("--kv-cache-dtype", "int8")),
    "int4": Case(_8B, 4.375, flags=("--quantize", "int4")),
    "w4a16": Case(
        _quantised(
            "compressed-tensors", format="pack-quantized", config_groups={"all": _W4A16},
            ignore=["lm_head"],
        ),
        4.125,
    ),
    "int8": Case(_8B, 8, flags=("--quantize", "int8")),
    "q6_k": Case(_8B, 6.5625, gguf="Q6_K"),
    "mixtral": Case(_shape("mixtral", 2, 4096, 14336, (32, 8, 128))),
}  # fmt: skip

TINY = {
    "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 1024, "moe_intermediate_size": 32,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "dtype": "float32",
}  # fmt: skip
"""Shrinks any case, to try the sweep itself on a CPU."""
