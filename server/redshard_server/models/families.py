"""The families that have native code, and what each leaves unsaid in config.json. No torch."""

from typing import Any, NamedTuple

import msgspec

from redshard_router.settings import StartupError
from redshard_server.models.config_file import ConfigFile


class Unsupported(StartupError):
    """The checkpoint may be sound, but the native code cannot run it."""


class Family(NamedTuple):
    assumed: dict[str, Any]
    """What Transformers takes where the file is silent."""
    fixed: dict[str, Any]
    """What it does whatever the file says."""
    traits: dict[str, Any]
    """Fields of `ModelConfig`."""


_UNBIASED = {"attention_bias": False, "mlp_bias": False}
_QWEN = {
    "max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False,
    "max_window_layers": 28,
}  # fmt: skip
_GEMMA3 = Family(
    {
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "sliding_window": 4096, "sliding_window_pattern": 6,
    },
    {"mlp_bias": False, "num_experts": 0},
    {
        "head_norms": True, "sandwich": True, "gain_offset": 1.0, "scaled_embedding": True,
        "overflows_float16": True, "unused": ("vision_tower", "multi_modal_projector"),
    },
)  # fmt: skip
_QWEN3_5 = Family(
    {
        "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
    },
    {"mlp_bias": False, "sliding_window": None},
    {
        "head_norms": True, "gain_offset": 1.0, "partial_rotary": True, "gated_attention": True,
        "unused": ("visual", "mtp"),
    },
)  # fmt: skip
_QWEN3_5_MOE = _QWEN3_5._replace(
    assumed=_QWEN3_5.assumed | {
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "intermediate_size": 512,
    },
    fixed=_QWEN3_5.fixed | {"norm_topk_prob": True},
)  # fmt: skip
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, {"sliding_window": None}, {}),
    "mistral": Family({"max_position_embeddings": 131072, "sliding_window": 4096}, _UNBIASED, {}),
    "phi3": Family(
        {
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        _UNBIASED,
        {"stacked": True, "partial_rotary": True},
    ),
    "qwen2": Family(_QWEN, _UNBIASED, {"qkv_bias": True}),
    "qwen3": Family(_QWEN | {"head_dim": 128}, {"mlp_bias": False}, {"head_norms": True}),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "mixtral": Family(
        {
            "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2,
        },
        _UNBIASED,
        {},
    ),
    "qwen3_moe": Family(
        _QWEN | {
            "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": False,
        },
        {"mlp_bias": False, "max_window_layers": 0},
        {"head_norms": True},
    ),
    "gpt_oss": Family(
        {
            "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32.0, "truncate": False,
                "original_max_position_embeddings": 4096,
            },
            "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
            "sliding_window": 128, "sliding_window_pattern": 2,
            "num_experts": 128, "num_experts_per_tok": 4,
            "torch_dtype": "bfloat16",  # the published files name none
        },
        {"mlp_bias": True},
        {"gate": "clamped", "sinks": True, "plain_softmax": False, "oss_experts": True},
    ),
}  # fmt: skip


def family_of(raw: dict[str, Any], source: object) -> Family:
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Unsupported(f"{source}: model_type {name!r} is none of {', '.join(FAMILIES)}")
    return FAMILIES[name]


def parse_file(raw: dict[str, Any], source: object, family: Family) -> ConfigFile:
    """Of a multimodal checkpoint, the part for text."""
    if isinstance(text := raw.get("text_config"), dict):
        outer = ("dtype", "torch_dtype", "tie_word_embeddings")
        raw = text | {key: raw[key] for key in outer if raw.get(key) is not None}
    try:
        return msgspec.convert(family.assumed | raw | family.fixed, ConfigFile, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source}: {error}") from error
