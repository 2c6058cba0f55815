"""What rank 0 and a follower say to each other. Tensors travel by collectives instead."""

from typing import NamedTuple

from msgspec import Struct

from redshard_router.engine.plan import StepPlan, StepResult
from redshard_router.messages import Failed, Start


class Layout(NamedTuple):
    """Ranks are numbered stage by stage, so a tensor-parallel group has neighbouring devices."""

    tensor: int = 1
    stages: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.stages

    @property
    def flags(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.stages}
        flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        return " ".join(flags) or "no sharding"


class Seat(Struct, frozen=True, tag=True):
    """The first message to a follower."""

    rank: int
    ranks: int
    device: str
    """Under torchrun it has no index, and each rank finds its own."""
    backend: str
    store: str
    """A file that all ranks hold open, or under torchrun a prefix in its store."""
    sharers: int
    """How many ranks, of all replicas, share a node's cores and memory."""
    interface: str | None = "lo"
    """For collectives, on rank 0's node."""


class Load(Struct, frozen=True, tag=True):
    start: Start
    layout: Layout


class Step(Struct, frozen=True, tag=True):
    plan: StepPlan


class StepMasks(Struct, frozen=True, tag=True):
    """Follows a step that has masked rows, to the last stage."""

    count: int
    words: bytes


class Result(Struct, frozen=True, tag=True):
    """From the last stage of a pipeline."""

    result: StepResult


class Beat(Struct, frozen=True, tag=True):
    pass


Message = Seat | Load | Step | StepMasks | Result | Beat | Failed
