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
    traits: dict[str, Any]
    """Fields of `ModelConfig`."""


_NOT_OF_ALL = {
    "attention_bias", "mlp_bias", "hidden_activation", "query_pre_attn_scalar",
    "attn_logit_softcapping", "rope_local_base_freq", "sliding_window", "use_sliding_window",
    "max_window_layers", "sliding_window_pattern", "full_attention_interval", "num_experts",
    "norm_topk_prob",
}  # fmt: skip
"""A family heeds only those of these that it assumes a value for. Files keep others' keys."""
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_QWEN3 = _QWEN | {"attention_bias": False}
_GEMMA3 = Family(
    {
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "sliding_window": 4096, "sliding_window_pattern": 6,
        "attention_bias": False, "attn_logit_softcapping": None,
    },
    {
        "head_norms": True, "sandwich": True, "gain_offset": 1.0, "scaled_embedding": True,
        "overflows_float16": True, "unused": ("vision_tower", "multi_modal_projector"),
    },
)  # fmt: skip
_QWEN3_5 = Family(
    {
        "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "attention_bias": False,
    },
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
)  # fmt: skip
FAMILIES = {
    "llama": Family(
        {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}, {}
    ),
    "mistral": Family({"max_position_embeddings": 131072, "sliding_window": 4096}, {}),
    "phi3": Family(
        {
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "sliding_window": None,
        },
        {"stacked": True, "partial_rotary": True},
    ),
    "qwen2": Family(_QWEN | {"max_window_layers": 28}, {"qkv_bias": True}),
    "qwen3": Family(_QWEN3 | {"head_dim": 128, "max_window_layers": 28}, {"head_norms": True}),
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
            "sliding_window": None,
        },
        {},
    ),
    "qwen3_moe": Family(
        _QWEN3 | {
            "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": False,
        },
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
        {
            "gate": "clamped", "sinks": True, "plain_softmax": False, "oss_experts": True,
            "mlp_bias": True,
        },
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
    heeded = {key: raw[key] for key in raw.keys() - (_NOT_OF_ALL - family.assumed.keys())}
    try:
        return msgspec.convert(family.assumed | heeded, ConfigFile, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source}: {error}") from error
