"""Readies a worker on a GPU: compiles kernels, and chooses and checks the attention backend."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from redshard_kernels.attention.base import Attention
from redshard_kernels.attention.check import TOLERANCE, attention_error
from redshard_kernels.attention.flash import FlashAttention
from redshard_kernels.attention.select import choose_flash
from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher, load
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.tuning import tuning_for
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import ModelConfig
from redshard_server.models.load import Checkpoint
from redshard_server.models.place import Place
from redshard_server.worker.device import architecture
from redshard_server.worker.memory import gpu_room
from redshard_server.worker.shard import ShardWorker

log = logging.getLogger(__name__)


def load_worker(
    settings: Settings,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    place: Place,
    sizes: tuple[int, int, int],
) -> tuple[ShardWorker, int, int]:
    """The worker, the bytes left for its cache, and `Capacity.free_tokens`."""
    config, free_at_start = checkpoint.config, torch.cuda.mem_get_info()[0]
    kernels = GpuKernels(replace(config, heads=place.heads(config.heads)), dtype, sizes[0], device)
    model = checkpoint.declare(config, dtype, device, kernels.ops, place)
    worker = ShardWorker(model, kernels.attention, *sizes)
    with ThreadPoolExecutor(1) as loader:
        filled = loader.submit(model.fill)
        kernels.compile(worker)
        worker.attention, copies = kernels.choose_attention(settings.attention_backend, sizes[1])
        filled.result()
    model.pack()
    return worker, gpu_room(worker, settings, free_at_start, copies), kernels.tuning.free_tokens


class GpuKernels:
    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, max_rows: int, device: torch.device
    ) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        self.tuning, self.launcher = tuning_for(architecture(device)), Launcher()
        self.ops = TritonOps(self.tuning, self.launcher)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.attention = TritonAttention(
            config.heads, dtype, max_rows, self.tuning, processors, self.launcher, device
        )

    def compile(self, worker: ShardWorker) -> None:
        with self.launcher.compile_only() as kernels:
            sizes = self.tuning.distinct_sizes
            worker.rehearse(
                {min(size, worker.step_tokens) for size in sizes},
                {min(size, worker.max_rows) for size in sizes},
            )
        load(kernels)

    def choose_attention(self, wanted: str, step_tokens: int) -> tuple[Attention, int]:
        """The backend, and the most memory that it may take for copies of keys and values."""
        if problem := self._problem(self.attention):
            raise StartupError(f"the Triton attention kernel {problem} on this device")
        heads, windows = self.config.heads, any(self.config.windows)
        varlen, reason = choose_flash(wanted, bool(torch.version.hip), heads, self.dtype, windows)
        if varlen:
            max_keys = max(self.config.max_length, step_tokens)
            flash = FlashAttention(heads, varlen, self.attention, max_keys)
            if not (problem := self._problem(flash)):
                log.info("Attention: flash for prompts, as %s; Triton for the rest", reason)
                return flash, max_keys * heads.kv * (2 * heads.size * self.dtype.itemsize + 32)
            reason = f"flash attention {problem}"
            log.warning("%s", reason)
        if wanted == "flash":
            raise StartupError(f"--attention-backend flash cannot be used: {reason}")
        log.info("Attention: Triton, as %s", reason)
        return self.attention, 0

    def _problem(self, backend: Attention) -> str | None:
        for window in set(self.config.windows):
            try:
                error = attention_error(backend, self.config.heads, self.dtype, self.device, window)
            except Exception as failure:  # Triton and flash-attn raise many unrelated kinds
                return f"failed ({failure})"
            if error > TOLERANCE[self.dtype]:
                return f"differs from its torch twin by {error:.2g}"
        return None
