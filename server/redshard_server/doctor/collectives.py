"""The collectives of a sharded model, among one process for each GPU, or two on the CPU."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from redshard_server.doctor.facts import Finding
from redshard_server.parallel.rank import NCCL_VARIABLES
from redshard_server.worker.graphs import Graphs

_SIZES = (1, 1 << 22)
"""Small and large messages travel by different protocols."""


def check_collectives(gpus: int) -> Finding:
    where = _on_every_rank(_plain, gpus)
    return Finding("", "ok", f"all-reduce, all-gather and broadcast are right on {where}")


def check_captured_collectives(gpus: int) -> Finding:
    where = _on_every_rank(_captured, gpus)
    return Finding("", "ok", f"an all-reduce and an all-gather replay from a graph on {where}")


def _on_every_rank(check: Callable[[torch.device], None], gpus: int) -> str:
    backend, ranks = ("nccl", gpus) if gpus else ("gloo", 2)  # On ROCm, "nccl" is RCCL.
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, (ranks, backend, f"file://{folder}/store", check), ranks)
    return f"{ranks} ranks of {backend}"


def _rank(
    rank: int, ranks: int, backend: str, store: str, check: Callable[[torch.device], None]
) -> None:
    os.environ.update(NCCL_VARIABLES, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group(backend, store, rank=rank, world_size=ranks)
    check(device)
    dist.destroy_process_group()


class _Exchange:
    def __init__(self, size: int, device: torch.device) -> None:
        ramp = (torch.arange(size, device=device) % 251 + 1).float()
        self.parts = torch.stack([ramp * (rank + 1) for rank in range(dist.get_world_size())])
        self.total, self.gathered = torch.empty_like(ramp), torch.empty_like(self.parts)

    def run(self) -> None:
        own = self.parts[dist.get_rank()]
        dist.all_reduce(self.total.copy_(own))
        dist.all_gather(list(self.gathered), own)

    def verify(self) -> None:
        _expect(self.total, self.parts.sum(0), "a wrong sum")
        _expect(self.gathered, self.parts, "wrong parts")


def _plain(device: torch.device) -> None:
    for size in _SIZES:
        (exchange := _Exchange(size, device)).run()
        exchange.verify()
        dist.broadcast(copy := exchange.parts[dist.get_rank()].clone(), 0)
        _expect(copy, exchange.parts[0], "a wrong copy")


def _captured(device: torch.device) -> None:
    exchange, graphs = _Exchange(4096, device), Graphs()
    step = partial(graphs.run, "step", exchange.run)
    with graphs.capturing():
        step()
    exchange.parts += 1
    step()
    exchange.verify()


def _expect(actual: torch.Tensor, expected: torch.Tensor, otherwise: str) -> None:
    if not torch.equal(actual, expected):
        raise ValueError(f"rank {dist.get_rank()} got {otherwise} of {actual.shape[-1]} values")
