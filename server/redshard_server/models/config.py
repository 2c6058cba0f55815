"""What the engine needs to know of a model, from its config.json."""

from dataclasses import dataclass, field
from math import gcd
from pathlib import Path
from typing import Any

from redshard_kernels.delta.types import DeltaShape
from redshard_kernels.types import CLAMPED_LIMIT, CLAMPED_SLOPE, Gate, Heads
from redshard_router.text import files
from redshard_server.models.config_file import FULL, LINEAR, SLIDING, ConfigFile, Experts
from redshard_server.models.families import Family, Unsupported, family_of, parse_file
from redshard_server.models.rope import read_rope, rope_switch

_GATES: dict[str, Gate] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab: int
    hidden: int
    heads: Heads
    windows: tuple[int, ...]
    """For each layer, how many tokens a token sees, itself included. 0 is all of them."""
    max_length: int
    dtype: str | None
    plain_softmax: bool = True
    """No layer has a soft cap or sinks, which flash attention lacks."""
    int8_cache: bool = False

    # The rest is for the native decoder alone.
    mlp: int = 0
    eps: float = 1e-6
    tied: bool = False
    rope: dict[str, Any] = field(default_factory=dict)
    kinds: tuple[str, ...] = ()
    """Each layer's type, as Transformers names it."""
    local_rope: dict[str, Any] | None = None
    """For sliding layers, if theirs differs."""
    partial_rotary: bool = False
    """The family honours `partial_rotary_factor`."""
    gate: Gate = "silu"
    query_scale: float | None = None
    cap: float = 0.0
    sinks: bool = False
    experts: Experts | None = None
    oss_experts: bool = False
    """They are stored as gpt-oss stores them: transposed, with gate and up interleaved."""
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    gated_attention: bool = False
    """Each head's rows of the query matrix are followed by a gate on that head's output."""
    delta: DeltaShape | None = None
    """Of the layers that have a Gated DeltaNet in place of attention."""
    sandwich: bool = False
    """What a layer adds to the residual stream is normed too."""
    gain_offset: float = 0.0
    """A norm's gain is this plus its weight."""
    scaled_embedding: bool = False
    overflows_float16: bool = False
    stacked: bool = False
    """The checkpoint stores queries, keys and values as one matrix, and the gate with `up`."""
    unused: tuple[str, ...] = ()
    """Modules that a checkpoint may hold and that text does not need."""

    @property
    def rope_switch(self) -> int:
        return rope_switch(self.rope, self.max_length)


def tensor_sizes(config: ModelConfig) -> list[int]:
    """Every rank has equally many heads of each kind. Only KV heads can be repeated."""
    kv, split = config.heads.kv, config.heads.query
    split = gcd(split, config.delta.key_heads) if config.delta else split
    return [n for n in range(1, split + 1) if split % n == 0 and not (kv % n and n % kv)]


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return parse_config(files.read_config(path), path)


def parse_config(raw: dict[str, Any], source: object, family: Family | None = None) -> ModelConfig:
    """Raises `Unsupported` for what the native code cannot run. Messages name the `source`."""
    family = family or family_of(raw, source)
    file = parse_file(raw, source, family)
    for name in ("final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(file, name):
            raise Unsupported(f"{source}: {name} is not supported")
    if file.is_causal is False:
        raise Unsupported(f"{source}: is_causal is false")
    if (activation := file.hidden_activation or file.hidden_act) not in _GATES:
        raise Unsupported(f"{source}: hidden_act {activation!r} is not supported")
    for name, usual in (("swiglu_limit", CLAMPED_LIMIT), ("swiglu_alpha", CLAMPED_SLOPE)):
        if getattr(file, name) not in (None, usual):
            raise Unsupported(f"{source}: a {name} other than {usual} is not supported")

    rope, length = read_rope(file, FULL), file.max_position_embeddings
    if rope["rope_type"] == "yarn":  # Qwen's advice is to add this and leave the length alone
        length = max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["partial_rotary_factor"] not in (None, 1) and "partial_rotary" not in family.traits:
        raise Unsupported(f"{source}: this family has no partial_rotary_factor")
    fields: dict[str, Any] = {
        "gate": _GATES[activation],
        "qkv_bias": file.attention_bias,
        "mlp_bias": file.mlp_bias,
        "plain_softmax": not file.attn_logit_softcapping,
    } | family.traits
    return ModelConfig(
        vocab=file.vocab_size,
        hidden=file.hidden_size,
        mlp=file.intermediate_size,
        heads=Heads(*file.heads),
        windows=tuple(window * (window < length) for window in file.windows),
        max_length=length,
        eps=file.rms_norm_eps,
        rope=rope,
        tied=file.tie_word_embeddings,
        dtype=_dtype(file, family),
        kinds=file.kinds,
        delta=_delta(file) if LINEAR in file.kinds else None,
        local_rope=read_rope(file, SLIDING) if file.rope_local_base_freq else None,
        query_scale=file.query_pre_attn_scalar and file.query_pre_attn_scalar**-0.5,
        cap=file.attn_logit_softcapping or 0.0,
        experts=file.experts,
        out_bias=file.attention_bias,
        **fields,
    )


def _delta(file: ConfigFile) -> DeltaShape:
    heads = file.linear_num_key_heads, file.linear_num_value_heads
    sizes = file.linear_key_head_dim, file.linear_value_head_dim
    return DeltaShape(*heads, *sizes, file.linear_conv_kernel_dim)


def _dtype(file: ConfigFile, family: Family) -> str | None:
    """Quantisers write float16 whatever the model was trained in."""
    stored = file.dtype or file.torch_dtype
    return "bfloat16" if stored == "float16" and "overflows_float16" in family.traits else stored
