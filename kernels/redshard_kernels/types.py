"""The plain data that kernels and their twins take."""

from typing import Literal, NamedTuple

from torch import Tensor

PAGE_SIZE = 16

Gate = Literal["silu", "gelu_tanh", "clamped"]
"""The activation of a gated product. The last is gpt-oss's SwiGLU."""
CLAMPED_LIMIT, CLAMPED_SLOPE = 7.0, 1.702


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    """In the dtype of what it norms, or in float32."""
    eps: float


class HeadNorms(NamedTuple):
    query: Norm
    key: Norm


class Heads(NamedTuple):
    query: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        return self.query // self.kv


class LayerCache(NamedTuple):
    """Each is (pages, KV heads, PAGE_SIZE, head size). Unwritten slots may hold anything."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    """If the keys are int8: bfloat16 (pages, KV heads, PAGE_SIZE), and likewise for the values,
    whose last two dimensions are then swapped in memory."""
    value_scales: Tensor | None = None


class Softmax(NamedTuple):
    """How a layer turns the products of queries and keys into chances."""

    scale: float | None = None
    """None is one over the root of the head size."""
    cap: float = 0.0
    """Scaled products pass through `cap * tanh(x / cap)`, unless this is 0."""
    sinks: Tensor | None = None
    """For each query head, a score that takes its share of the chances and has no value."""


class Inputs(NamedTuple):
    """One int32 for each token of a step."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where its key and value go: page * PAGE_SIZE + offset."""
