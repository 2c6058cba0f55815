"""What a worker asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from redshard_kernels.delta.types import Recurrence
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import Heads, Inputs, LayerCache, Softmax
from redshard_server.models.config import ModelConfig
from redshard_server.models.place import Place, Span


class LayerStep(NamedTuple):
    """One attention layer's view of a step. It stores its keys and values, and then attends."""

    inputs: Inputs
    cache: LayerCache
    attend: Callable[[Tensor, Softmax], Tensor]
    """From queries of (tokens, heads, head size) to (tokens, heads * head size)."""


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of all requests side by side, then padding. It may be captured in a graph."""

    tokens: Tensor
    positions: Tensor
    layers: list[LayerStep]
    """One for each of `Model.windows`."""
    recurrence: Recurrence | None = None
    used: Tensor | None = None
    """How many of the tokens are not padding."""


class Model(Protocol):
    """Is built with empty weights, so that kernels can compile while those are filled."""

    config: ModelConfig
    ops: TorchOps
    place: Place
    dtype: torch.dtype
    device: torch.device
    heads: Heads
    """This rank's."""
    windows: tuple[int, ...]
    """Of this stage's attention layers."""
    vocabulary: Span
    """The ids that `logits` covers."""

    @property
    def state_floats(self) -> int:
        """The recurrent state that this rank keeps for each sequence."""

    @property
    def capturable(self) -> bool:
        """Whether its steps may be captured in graphs."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def step_bytes(self) -> int:
        """Of the weights that a step of one token reads."""

    def fill(self) -> None:
        """Reads the weights. Another thread may run steps meanwhile, and discard their results."""

    def arrange(self) -> None:
        """Follows `fill`, with no step running."""

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        """Leaves in `x` the residual stream after this stage's last layer, for every token.

        On a stage after the first, `x` holds the stream that the stage before has left.
        """

    def logits(self, x: Tensor) -> Tensor: ...
