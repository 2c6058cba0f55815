"""Builds a ready worker from a checkpoint folder."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch

from redshard_kernels.types import PAGE_SIZE
from redshard_router.engine.plan import Capacity
from redshard_router.messages import Ready, Start
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import ModelConfig, tensor_sizes
from redshard_server.models.load import Checkpoint, open_model
from redshard_server.models.place import Place
from redshard_server.worker.adapters import with_adapters
from redshard_server.worker.device import choose_device, choose_dtype
from redshard_server.worker.drafters import start_drafting
from redshard_server.worker.memory import fit_pool
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.site import CpuSite, Site
from redshard_server.worker.warm_up import warm_up

log = logging.getLogger(__name__)


class Post(NamedTuple):
    """Where a worker runs, and beside which others."""

    device: torch.device
    place: Place = Place()
    sharers: int = 1
    """How many workers share the host's cores and memory."""
    ask_all: Callable[[Any], list[Any]] = lambda value: [value]
    """Takes plain data from each of the model's ranks, and gives each the list of it all."""


def start_worker(start: Start, post: Post | None = None) -> tuple[ShardWorker, Capacity, Ready]:
    settings = start.settings
    checkpoint = with_adapters(open_model(Path(start.folder), settings), start.adapters)
    config = _as_set(checkpoint.config, settings)
    device, place, sharers, ask_all = post or Post(choose_device(settings))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
    dtype = choose_dtype(settings, config.dtype, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    log.info("Running on %s in %s", name, str(dtype).removeprefix("torch."))

    vocab, drawn, draft = config.vocab, min(config.vocab, start.tokenizer_size), None
    site = _site_type(device)(settings, dtype, device, drawn, sharers)
    if start.draft_folder and place.first:
        small = _open_draft(start, config.max_length, drawn, place.ranks)
        draft, vocab = site.declare(small, replace(place, stages=1)), min(vocab, small.config.vocab)
    worker = site.declare(checkpoint._replace(config=config), place)
    drafting = start_drafting(worker, settings, draft)
    room, free_tokens = site.load(worker)

    fits = ask_all(fit_pool(worker, settings, room))
    pages, states, max_length = map(min, zip(*fits, strict=True))
    worker.allocate_cache(pages, states)
    kv_tokens = pages // len(worker.groups.windows) * PAGE_SIZE
    log.info("KV cache: %d tokens, %.1f GiB", kv_tokens, pages * worker.page_bytes / 2**30)
    if device.type == "cuda":
        warm_up(worker, capture=not settings.enforce_eager)
    # Each rank has timed them for itself, but a collective needs all to pad alike.
    workers = worker, *worker.helpers
    timed = zip_longest(*ask_all([own.token_sizes for own in workers]), fillvalue=())
    for own, sizes in zip(workers, timed, strict=False):
        own.token_sizes = sorted(set().union(*sizes))
    capacity = Capacity(
        rows=worker.max_rows,
        step_tokens=worker.step_tokens,
        free_tokens=free_tokens,
        pages=pages,
        page_size=PAGE_SIZE,
        adapters=start.adapters.slots if start.adapters else 0,
        weight_bytes=worker.model.step_bytes,
        page_bytes=worker.page_bytes,
        windows=worker.groups.kept,
        stages=place.stages,
        rope_switch=config.rope_switch,
        states=states,
        drafting=drafting,
    )
    stages = ask_all(worker.adapters.modules if worker.adapters else {})
    adaptable = {name: tuple(shape) for modules in stages for name, shape in modules.items()}
    ready = Ready(max_length, vocab, kv_tokens, PAGE_SIZE, site.step_timeout, adaptable)
    return worker, capacity, ready


def _open_draft(start: Start, length: int, vocab: int, ranks: int) -> Checkpoint:
    """Past its own context its guesses are only poor, if its positions are rotary."""
    assert start.draft_folder
    small = open_model(Path(start.draft_folder), start.settings)
    if (own := small.config).vocab < vocab:
        raise StartupError(f"the draft model has {own.vocab} tokens, but the tokenizer {vocab}")
    if own.max_length < length and not own.rope:
        raise StartupError(f"the draft model needs --max-model-len {own.max_length} or less")
    if ranks not in (sizes := tensor_sizes(own)):
        raise StartupError(f"the draft model's heads allow only these tensor sizes: {sizes}")
    return small._replace(config=replace(own, max_length=length))


def _as_set(config: ModelConfig, settings: Settings) -> ModelConfig:
    length = settings.max_model_len or config.max_length
    if length > config.max_length:
        raise StartupError(f"--max-model-len is {length}, but the model's is {config.max_length}")
    return replace(config, max_length=length, int8_cache=settings.kv_cache_dtype == "int8")


def _site_type(device: torch.device) -> type[Site]:
    if device.type != "cuda":
        return CpuSite
    from redshard_server.worker.gpu_site import GpuSite  # the CPU needs no Triton

    return GpuSite
