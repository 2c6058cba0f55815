"""Where a worker's models are loaded, and what differs there between the CPU and a GPU."""

import logging
from dataclasses import dataclass
from typing import ClassVar

import torch

from redshard_kernels.attention.twin import TorchAttention
from redshard_kernels.cpu import cpu_ops
from redshard_router.settings import Settings, StartupError
from redshard_server.models.load import Checkpoint
from redshard_server.models.place import Place
from redshard_server.worker.memory import cpu_room
from redshard_server.worker.shard import ShardWorker

log = logging.getLogger(__name__)


@dataclass
class Site:
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    vocab: int
    sharers: int
    """How many workers share the host's cores and memory."""

    default_rows: ClassVar[int]
    default_step_tokens: ClassVar[int]
    step_timeout: ClassVar[int]

    def __post_init__(self) -> None:
        """Refuses the settings that have no meaning here."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """As `ShardWorker` takes them."""
        rows = self.settings.max_num_seqs or self.default_rows
        tokens = self.settings.max_num_batched_tokens or max(self.default_step_tokens, rows)
        return min(rows, tokens), tokens, self.vocab

    def declare(self, checkpoint: Checkpoint, place: Place) -> ShardWorker:
        """A worker whose weights are still empty."""
        raise NotImplementedError

    def load(self, worker: ShardWorker) -> tuple[int, int]:
        """Fills it and its helpers. Returns its cache's bytes, and `Capacity.free_tokens`."""
        raise NotImplementedError


class CpuSite(Site):
    default_rows, default_step_tokens, step_timeout = 64, 1024, 900

    def __post_init__(self) -> None:
        if (backend := self.settings.attention_backend) != "auto":
            raise StartupError(f"--attention-backend {backend} needs a GPU")
        if self.settings.pack_weights == "on":
            raise StartupError("--pack-weights on needs a GPU")

    def declare(self, checkpoint: Checkpoint, place: Place) -> ShardWorker:
        ops = cpu_ops(self.dtype)
        model = checkpoint.declare(checkpoint.config, self.dtype, self.device, ops, place)
        return ShardWorker(model, TorchAttention(model.heads), *self.sizes)

    def load(self, worker: ShardWorker) -> tuple[int, int]:
        for each in (worker, *worker.helpers):
            each.model.fill()
            each.model.arrange()
        log.info("Attention: torch, as this is the CPU")
        if worker.adapters:  # they learn from a pass which products there are
            worker.rehearse([1], [])
        return cpu_room(worker, self.sharers), 128
