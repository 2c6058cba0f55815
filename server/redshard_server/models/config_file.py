"""The fields of config.json, in the spellings of both old and new Transformers. No torch."""

from typing import Annotated, Any, NamedTuple

import msgspec

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_Size = Annotated[int, msgspec.Meta(gt=0)]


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
    is_causal: bool | None = None
    rope_theta: float = 10000.0
    rope_local_base_freq: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: _Size | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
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
