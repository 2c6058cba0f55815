"""Builds a ready worker from a checkpoint folder."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from redshard_kernels.attention.twin import TorchAttention
from redshard_kernels.cpu import cpu_ops
from redshard_kernels.types import PAGE_SIZE
from redshard_router.engine.plan import Capacity
from redshard_router.messages import Ready, Start
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import ModelConfig
from redshard_server.models.load import Checkpoint, open_model
from redshard_server.models.place import Place
from redshard_server.worker.device import choose_device, choose_dtype
from redshard_server.worker.memory import cpu_room, fit_pool
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.warm_up import warm_up

log = logging.getLogger(__name__)

_DEFAULT_SIZES = {"cuda": (256, 8192), "cpu": (64, 1024)}
"""Rows, and tokens in a step."""
_STEP_TIMEOUTS = {"cuda": 120, "cpu": 900}
_CPU_FREE_TOKENS = 128


def start_worker(start: Start) -> tuple[ShardWorker, Capacity, Ready]:
    settings = start.settings
    checkpoint = open_model(Path(start.folder), settings)
    config = _limit_length(checkpoint.config, settings)
    device = choose_device(settings)
    dtype = choose_dtype(settings, config.dtype, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    log.info("Running on %s in %s", name, str(dtype).removeprefix("torch."))

    rows, step_tokens = _DEFAULT_SIZES[device.type]
    rows = settings.max_num_seqs or rows
    step_tokens = settings.max_num_batched_tokens or max(step_tokens, rows)
    sizes = (min(rows, step_tokens), step_tokens, min(config.vocab, start.tokenizer_size))
    load = _load_on_gpu if device.type == "cuda" else _load_on_cpu
    worker, room, free_tokens = load(
        settings, checkpoint._replace(config=config), dtype, device, Place(), sizes
    )

    pages, max_length = fit_pool(worker, settings, room)
    worker.allocate_cache(pages)
    log.info("KV cache: %d tokens, %.1f GiB", pages * PAGE_SIZE, pages * worker.page_bytes / 2**30)
    if device.type == "cuda":
        warm_up(worker, capture=not settings.enforce_eager)
    capacity = Capacity(
        rows=worker.max_rows,
        step_tokens=step_tokens,
        free_tokens=free_tokens,
        pages=pages,
        page_size=PAGE_SIZE,
        weight_bytes=worker.model.step_bytes,
        page_bytes=worker.page_bytes,
    )
    timeout = _STEP_TIMEOUTS[device.type]
    return worker, capacity, Ready(max_length, config.vocab, pages * PAGE_SIZE, PAGE_SIZE, timeout)


def _limit_length(config: ModelConfig, settings: Settings) -> ModelConfig:
    length = settings.max_model_len or config.max_length
    if length > config.max_length:
        raise StartupError(f"--max-model-len is {length}, but the model's is {config.max_length}")
    return replace(config, max_length=length)


def _load_on_cpu(
    settings: Settings,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    place: Place,
    sizes: tuple[int, int, int],
) -> tuple[ShardWorker, int, int]:
    """The worker, the bytes left for its cache, and `Capacity.free_tokens`."""
    if settings.attention_backend != "auto":
        raise StartupError(f"--attention-backend {settings.attention_backend} needs a GPU")
    model = checkpoint.declare(checkpoint.config, dtype, device, cpu_ops(dtype), place)
    model.fill()
    model.pack()
    log.info("Attention: torch, as this is the CPU")
    worker = ShardWorker(model, TorchAttention(model.heads), *sizes)
    return worker, cpu_room(worker), _CPU_FREE_TOKENS


def _load_on_gpu(
    settings: Settings,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    place: Place,
    sizes: tuple[int, int, int],
) -> tuple[ShardWorker, int, int]:
    from redshard_server.worker.gpu_setup import load_worker  # the CPU needs no Triton

    return load_worker(settings, checkpoint, dtype, device, place, sizes)
