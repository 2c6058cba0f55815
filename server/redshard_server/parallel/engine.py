"""Gives an engine its devices, and a worker that spans them."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from redshard_router.engine.plan import Capacity, Worker
from redshard_router.messages import Ready, Start
from redshard_router.settings import Settings, StartupError
from redshard_server.parallel import topology
from redshard_server.parallel.layouts import Planner, why_unshardable
from redshard_server.parallel.leader import Team
from redshard_server.parallel.messages import Layout
from redshard_server.parallel.torchrun import Job
from redshard_server.worker.device import choose_device
from redshard_server.worker.startup import Post, start_worker

log = logging.getLogger(__name__)

_SURELY_FITS = 0.2
"""A checkpoint whose files take less of a device than this starts with no planning."""


def start_engine(
    start: Start, replica: int, job: Job | None, lost: Callable[[str], None]
) -> tuple[Worker, Capacity, Ready, torch.device]:
    settings, replicas = start.settings, start.settings.data_parallel_size
    device = choose_device(settings)
    layout, devices = choose_devices(Path(start.folder), settings, device, replica, job)
    if layout.size == 1:
        return *start_worker(start, Post(torch.device(devices[0]), sharers=replicas)), device
    where = f"{layout.size} ranks" if job or device.type == "cpu" else ", ".join(devices)
    log.info("Sharding over %s, with %s", where, layout.flags)
    return *Team(devices, replicas, lost, job).load(start, layout), device


def choose_devices(
    folder: Path, settings: Settings, device: torch.device, replica: int, job: Job | None
) -> tuple[Layout, list[str]]:
    planner = cache(lambda: Planner(folder, settings, device))
    sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
    layout, unshardable = Layout(sizes[0] or 1, sizes[1] or 1), why_unshardable(folder)
    if job or layout.size > 1:
        if unshardable:
            raise StartupError(f"only the native families can be sharded, and {unshardable}")
        layout = planner().for_job(job.ranks, job.local_ranks) if job else planner().check(layout)
    if device.type == "cpu":
        return layout, ["cpu"] * layout.size

    gpus, replicas = topology.ordered_gpus(), settings.data_parallel_size
    if not job and (needed := layout.size * replicas) > len(gpus):
        flags = [*([layout.flags] * (layout.size > 1)), f"--data-parallel-size {replicas}"]
        asked = " ".join(flags if replicas > 1 else flags[:1])
        raise StartupError(f"{asked} needs {needed} GPUs, but this process sees {len(gpus)}")
    least = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    memory = least * settings.gpu_memory_utilization
    stored = sum(path.stat().st_size for path in [folder, *folder.glob("*")] if path.is_file())
    if stored > _SURELY_FITS * memory and not unshardable:
        fixed = layout if job or any(sizes) else None
        layout = planner().choose(job.ranks if job else len(gpus) // replicas, memory, fixed)
    if job:
        return layout, ["cuda"] * layout.size
    own = (gpus if layout.size > 1 else sorted(gpus))[replica * layout.size :][: layout.size]
    return layout, [f"cuda:{gpu}" for gpu in own]
