"""The families that have native code, and their config.json in old and new spellings. No torch."""

from typing import Annotated, Any, NamedTuple

import msgspec

from redshard_router.settings import StartupError

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_Size = Annotated[int, msgspec.Meta(gt=0)]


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


class Experts(NamedTuple):
    total: int
    chosen: int
    inner: int
    shared: int
    """The inner width of one more expert that every token visits, or 0."""
    normalised: bool
    layers: frozenset[int]
    """The others are dense."""


class ConfigFile(msgspec.Struct, kw_only=True):
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None
    rope_theta: float = 10000.0
    rope_local_base_freq: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: _Size | None = None
    partial_rotary_factor: float | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: _Size | None = None
    full_attention_interval: _Size | None = None
    layer_types: list[str] | None = None
    num_experts: int = 0
    num_local_experts: int | None = None
    num_experts_per_tok: _Size = 1
    moe_intermediate_size: _Size | None = None
    shared_expert_intermediate_size: int = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] | None = None
    swiglu_limit: float | None = None
    swiglu_alpha: float | None = None
    linear_num_key_heads: _Size = 16
    linear_num_value_heads: _Size = 32
    linear_key_head_dim: _Size = 128
    linear_value_head_dim: _Size = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=5)] = 4

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if self.experts and self.experts.chosen > self.experts.total:
            raise ValueError("num_experts_per_tok is more than the number of experts")

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, KV heads, and their size."""
        count = self.num_attention_heads
        return count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count

    @property
    def kinds(self) -> tuple[str, ...]:
        """`layer_types`, which older files imply."""
        layers, period = range(self.num_hidden_layers), self.sliding_window_pattern
        other = LINEAR if self.full_attention_interval else SLIDING
        period = period or self.full_attention_interval
        others = ((n + 1) % period if period else n >= self.max_window_layers for n in layers)
        return tuple(self.layer_types or (other if is_other else FULL for is_other in others))

    @property
    def windows(self) -> tuple[int, ...]:
        window = (self.sliding_window or 0) * self.use_sliding_window
        return tuple(window * (kind == SLIDING) for kind in self.kinds)

    @property
    def experts(self) -> Experts | None:
        if not self.num_experts:
            return None
        step = self.decoder_sparse_step
        return Experts(
            self.num_local_experts or self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size or self.intermediate_size,
            self.shared_expert_intermediate_size,
            self.norm_topk_prob,
            frozenset(range(step - 1, self.num_hidden_layers, step))
            - {*(self.mlp_only_layers or ())},
        )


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
