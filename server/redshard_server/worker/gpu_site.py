"""Readies a worker on a GPU: loads the model while its kernels compile, and tunes them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from redshard_kernels.gpu.launcher import Launcher, load
from redshard_kernels.gpu.ops import TritonOps
from redshard_router.settings import StartupError
from redshard_server.models.load import Checkpoint
from redshard_server.models.place import Place
from redshard_server.tune.gpu import gpu_tuner
from redshard_server.tune.tuner import Tuner
from redshard_server.worker.attention_setup import AttentionSetup
from redshard_server.worker.memory import gpu_room, spare_room
from redshard_server.worker.packing import pack_weights
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.site import Site


class _Kernels(NamedTuple):
    ops: TritonOps
    attention: AttentionSetup
    tuner: Tuner


class GpuSite(Site):
    default_rows, default_step_tokens, step_timeout = 256, 8192, 120

    def __post_init__(self) -> None:
        if self.settings.pack_weights == "on" and self.dtype != torch.bfloat16:
            raise StartupError("--pack-weights on needs --dtype bfloat16")
        self._free_at_start = torch.cuda.mem_get_info()[0]
        self._launcher = Launcher()
        self._kernels: dict[ShardWorker, _Kernels] = {}

    def declare(self, checkpoint: Checkpoint, place: Place) -> ShardWorker:
        config, (rows, step_tokens, _) = checkpoint.config, self.sizes
        attention = AttentionSetup(
            heads=place.heads(config.heads),
            windows=config.windows,
            plain=config.plain_softmax,
            int8=config.int8_cache,
            max_rows=rows,
            max_keys=max(config.max_length, step_tokens),
            dtype=self.dtype,
            device=self.device,
            processors=torch.cuda.get_device_properties(self.device).multi_processor_count,
            launcher=self._launcher,
        )
        tuner = gpu_tuner(attention)
        ops = TritonOps(tuner.tuning, self._launcher)
        model = checkpoint.declare(config, self.dtype, self.device, ops, place)
        worker = ShardWorker(model, attention.triton(tuner.tuning), *self.sizes)
        self._kernels[worker] = _Kernels(ops, attention, tuner)
        return worker

    def load(self, worker: ShardWorker) -> tuple[int, int]:
        for each in (*worker.helpers, worker):
            self._fill(each)
        settings, (ops, attention, tuner) = self.settings, self._kernels[worker]
        if tuner.tune(worker, ops, settings):
            ops.products.tuning, ours = tuner.tuning, attention.triton(tuner.tuning)
            worker.attention = attention.choose(settings.attention_backend, tuner.backend, ours)
        reserve = attention.copy_bytes(worker.attention)
        room = gpu_room(worker, settings, self._free_at_start, reserve)
        room -= pack_weights(ops, tuner, settings, spare_room(worker, settings, room))
        return room, tuner.tuning.free_tokens

    def _fill(self, worker: ShardWorker) -> None:
        _, attention, tuner = self._kernels[worker]
        wanted, sizes = self.settings.attention_backend, tuner.tuning.distinct_sizes
        with ThreadPoolExecutor(1, "", torch.cuda.set_device, (self.device,)) as loader:
            filled = loader.submit(worker.model.fill)
            with self._launcher.compile_only() as kernels:
                worker.rehearse(
                    {min(size, worker.step_tokens) for size in sizes},
                    {min(size, worker.pick_sizes[-1]) for size in sizes},
                )
            load(kernels)
            ours = attention.triton(tuner.tuning)
            worker.attention = attention.choose(wanted, tuner.backend, ours)
            filled.result()
        worker.model.arrange()
