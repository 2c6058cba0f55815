"""Readies a worker on a GPU: loads the model while its kernels compile, and tunes them."""

from concurrent.futures import ThreadPoolExecutor

import torch

from redshard_kernels.gpu.launcher import Launcher, load
from redshard_kernels.gpu.ops import TritonOps
from redshard_router.settings import Settings
from redshard_server.models.load import Checkpoint
from redshard_server.models.place import Place
from redshard_server.tune.gpu import gpu_tuner
from redshard_server.worker.attention_setup import AttentionSetup
from redshard_server.worker.memory import gpu_room
from redshard_server.worker.shard import ShardWorker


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
    wanted, launcher = settings.attention_backend, Launcher()
    attention = AttentionSetup(
        heads=place.heads(config.heads),
        windows=config.windows,
        plain=config.plain_softmax,
        int8=config.int8_cache,
        max_rows=sizes[0],
        max_keys=max(config.max_length, sizes[1]),
        dtype=dtype,
        device=device,
        processors=torch.cuda.get_device_properties(device).multi_processor_count,
        launcher=launcher,
    )
    tuner = gpu_tuner(attention)
    ops, ours = TritonOps(tuner.tuning, launcher), attention.triton(tuner.tuning)
    model = checkpoint.declare(config, dtype, device, ops, place)
    worker = ShardWorker(model, ours, *sizes)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as loader:
        filled = loader.submit(model.fill)
        _compile(worker, launcher, tuner.tuning.distinct_sizes)
        worker.attention = attention.choose(wanted, tuner.backend, ours)
        filled.result()
    model.pack()
    if tuner.tune(worker, ops, settings):
        ops.products.tuning, ours = tuner.tuning, attention.triton(tuner.tuning)
        worker.attention = attention.choose(wanted, tuner.backend, ours)
    room = gpu_room(worker, settings, free_at_start, attention.copy_bytes(worker.attention))
    return worker, room, tuner.tuning.free_tokens


def _compile(worker: ShardWorker, launcher: Launcher, sizes: list[int]) -> None:
    with launcher.compile_only() as kernels:
        worker.rehearse(
            {min(size, worker.step_tokens) for size in sizes},
            {min(size, worker.max_rows) for size in sizes},
        )
    load(kernels)
