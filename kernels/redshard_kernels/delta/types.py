"""What the Gated DeltaNet's kernel and its twin take."""

from typing import NamedTuple

from torch import Tensor

from redshard_kernels.types import Norm


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Queries, keys and values. A token's projection has these, then the output's gates."""
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def history(self) -> int:
        """A state has this many floats of the convolution's last inputs, and then the memory."""
        return (self.taps - 1) * self.channels

    @property
    def floats(self) -> int:
        return self.history + self.key_size * self.values


class DeltaWeights(NamedTuple):
    shape: DeltaShape
    taps: Tensor
    """(channels, 1, taps)"""
    log_rates: Tensor
    """For each value head, as is `step_biases`."""
    step_biases: Tensor
    norm: Norm


class Recurrence(NamedTuple):
    """Which tokens of a step continue which states. A sequence's first token finds a blank one."""

    entries: Tensor
    """As `gather_inputs` takes them."""
    positions: Tensor
    slots: Tensor
    """Each row's."""
    states: Tensor
    """float32 (slots, floats)"""
