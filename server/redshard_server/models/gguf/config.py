"""The config.json that a GGUF file's metadata stands for."""

from typing import Any

from redshard_router.settings import StartupError
from redshard_router.text.gguf_header import Metadata
from redshard_server.models.gguf.blocks import FLOATS
from redshard_server.models.gguf.tensors import Mapped

_FAMILIES = {
    "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text", "phi3": "phi3",
}  # fmt: skip
_NEEDED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SCALING = {
    "type": "rope_type", "factor": "factor", "finetuned": "finetuned",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor", "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate",
}  # fmt: skip
_ROPE_TENSORS = {
    "rope_freqs.weight": ("divided", "divisors"),
    "rope_factors_long.weight": ("longrope", "long_factor"),
    "rope_factors_short.weight": ("longrope", "short_factor"),
}
_GEMMA_27B_LAYERS = 62


def config_json(metadata: Metadata, mapped: dict[str, Mapped]) -> dict[str, Any]:
    """Takes out of `mapped` the tensors that are settings."""
    name = metadata["general.architecture"]
    if name not in _FAMILIES:
        raise StartupError(
            f"{metadata.path}: the architecture {name!r} is not supported in GGUF; these are: "
            + ", ".join(_FAMILIES)
        )
    if metadata.get("general.type", "model") != "model":
        raise StartupError(f"{metadata.path} holds no model, but an {metadata['general.type']}")
    if not metadata.get(f"{name}.attention.causal", True):
        raise StartupError(f"{metadata.path} is not a causal language model")
    if not (table := mapped.get("token_embd.weight")):
        raise StartupError(f"{metadata.path} lacks token_embd.weight")

    raw = {ours: metadata[f"{name}.{its}"] for ours, its in _NEEDED.items()}
    raw |= {ours: v for ours, its in _OPTIONAL.items() if (v := metadata.get(f"{name}.{its}"))}
    even_share = raw["hidden_size"] // raw["num_attention_heads"]
    size = metadata.get(f"{name}.attention.key_length", even_share)
    if name == "gemma3":  # The file does not say, so llama.cpp too knows this model by its depth.
        large = raw["num_hidden_layers"] == _GEMMA_27B_LAYERS
        raw["query_pre_attn_scalar"] = even_share if large else size
    mixtral = name == "llama" and "num_local_experts" in raw
    floats = FLOATS.get(mapped.get("blk.0.attn_output.weight", table).kind, "bfloat16")
    return raw | {
        "model_type": "mixtral" if mixtral else _FAMILIES[name],
        "vocab_size": len(table.data),
        "head_dim": size,
        "sliding_window": raw.get("sliding_window"),
        "partial_rotary_factor": metadata.get(f"{name}.rope.dimension_count", size) / size,
        "rope_scaling": _scaling(metadata, f"{name}.rope.", mapped),
        "attention_bias": "blk.0.attn_output.bias" in mapped,
        "mlp_bias": "blk.0.ffn_down.bias" in mapped,
        "tie_word_embeddings": "output.weight" not in mapped,
        "norm_topk_prob": True,
        "dtype": str(floats).removeprefix("torch."),
    }


def _scaling(metadata: Metadata, prefix: str, mapped: dict[str, Mapped]) -> dict[str, Any]:
    rope = {"factor": metadata.get(f"{prefix}scale_linear", 1.0), "rope_type": "linear"}
    for key, value in metadata.items():
        if (own := key.removeprefix(f"{prefix}scaling.")) != key:
            if own not in _SCALING:
                raise StartupError(f"{metadata.path}: {key} is not supported")
            rope[_SCALING[own]] = value
    if rope["rope_type"] == "none" or (rope["factor"] or 1) == 1:
        del rope["factor"]
        rope["rope_type"] = "default"
    for name, (kind, field) in _ROPE_TENSORS.items():
        if name in mapped and "factor" not in rope:
            rope |= {"rope_type": kind, field: mapped.pop(name).data.tolist()}
    return rope
