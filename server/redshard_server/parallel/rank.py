"""What every rank does: join the others, form groups, and load its part of a model."""

import itertools
import os
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from redshard_router.engine.plan import Capacity
from redshard_router.messages import Ready
from redshard_server.models.place import Place
from redshard_server.parallel.messages import Load, Seat
from redshard_server.parallel.stage import Stage
from redshard_server.parallel.topology import ordered_gpus
from redshard_server.parallel.torchrun import Job
from redshard_server.worker.startup import Post, start_worker

NCCL_VARIABLES = {
    # This leaves out torch's watchdog, whose polling of events aborts a graph's capture on ROCm.
    # Our channels do its job, and a collective on the current stream still does not wait.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port
}


class Rank:
    def __init__(self, seat: Seat, job: Job | None = None) -> None:
        """Waits for all the others. Under torchrun, the user's choice of interface wins."""
        self.seat, self.device = seat, torch.device(seat.device)
        if self.device.type == "cuda":
            if job:
                self.device = torch.device("cuda", job.pick(ordered_gpus()))
            torch.cuda.set_device(self.device)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if seat.interface and not (job and name in os.environ):
                os.environ[name] = seat.interface
        os.environ.update(NCCL_VARIABLES)
        self._store = job.store(seat.store) if job else dist.FileStore(seat.store, -1)  # type: ignore[attr-defined]
        self._store.set_timeout(dist.default_pg_timeout)  # ranks can load minutes apart
        self._rounds = itertools.count()
        dist.init_process_group("gloo", store=self._store, rank=seat.rank, world_size=seat.ranks)

    def load(self, load: Load) -> tuple[Stage, Capacity, Ready]:
        tensor, stages = load.layout
        stage, rank = divmod(self.seat.rank, tensor)
        everyone = list(range(self.seat.ranks))
        groups = [self._group(everyone[at : at + tensor]) for at in everyone[::tensor]]
        onward = {at: self._group([at, at + tensor]) for at in everyone[:-tensor]}
        place = Place(rank, tensor, stage, stages, groups[stage])
        post = Post(self.device, place, self.seat.sharers, self._ask_all)
        worker, capacity, ready = start_worker(load.start, post)
        links = onward.get(self.seat.rank - tensor), onward.get(self.seat.rank)
        return Stage(worker, *links), capacity, ready

    def _group(self, members: list[int]) -> dist.ProcessGroup | None:
        """Every rank has to call this, but only members get the group."""
        if len(members) == 1:
            return None
        group: dist.ProcessGroup = dist.new_group(members, backend=self.seat.backend)
        if self.seat.rank not in members:
            return None
        # NCCL connects at first use, and takes memory then.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group

    def _ask_all(self, value: Any) -> list[Any]:
        """Torch's collectives for objects would unpickle what the network sent."""
        key = f"ask/{next(self._rounds)}"
        self._store.set(f"{key}/{self.seat.rank}", msgspec.json.encode(value).decode())
        return [msgspec.json.decode(self._store.get(f"{key}/{r}")) for r in range(self.seat.ranks)]
