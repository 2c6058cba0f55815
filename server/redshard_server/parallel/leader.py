"""Rank 0: starts or admits the followers, and stands to the step loop for all ranks together."""

import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from redshard_router.engine.plan import Capacity, Masks, PendingStep, StepPlan, StepResult
from redshard_router.messages import Ready, Start
from redshard_router.wire import frame
from redshard_server.parallel.channel import SILENT_SECONDS, Channel
from redshard_server.parallel.deadline import Deadline, Timed
from redshard_server.parallel.messages import Layout, Load, Result, Seat, Step, StepMasks
from redshard_server.parallel.processes import spawn_follower
from redshard_server.parallel.rank import Rank
from redshard_server.parallel.stage import Stage
from redshard_server.parallel.torchrun import Job, outward_interface

_LOADING_SILENT_SECONDS = 300
"""Imports and drivers can hold the interpreter's lock for long."""


class Team:
    def __init__(
        self, devices: list[str], replicas: int, lost: Callable[[str], None], job: Job | None = None
    ) -> None:
        """One rank for each device. `lost` is told of a rank's end, and must end this process."""
        if job:
            connections, store, sharers = job.admit(), uuid.uuid4().hex, job.local_ranks
            interface = outward_interface(connections) or ("lo" if job.one_node else None)
        else:
            connections, store = self._spawn(len(devices) - 1)
            sharers, interface = len(devices) * replicas, "lo"
        # NCCL refuses two ranks on one GPU.
        own_gpus = devices[0] != "cpu" and (job or len(set(devices)) == len(devices))
        backend = "nccl" if own_gpus else "gloo"
        seat = Seat(0, len(devices), devices[0], backend, store, sharers, interface)
        self.channels: list[Channel] = []
        for rank, connection in enumerate(connections, 1):
            report = partial(lambda rank, what: lost(f"rank {rank} {what}"), rank)
            self.channels.append(channel := Channel(connection, report, _LOADING_SILENT_SECONDS))
            channel.send(frame(replace(seat, rank=rank, device=devices[rank])))
        self._rank, self._lost = Rank(seat, job), lost

    def load(self, start: Start, layout: Layout) -> tuple["ShardedWorker", Capacity, Ready]:
        if self._rank.seat.backend == "gloo":  # its collectives run on the host
            start = replace(start, settings=replace(start.settings, enforce_eager=True))
        for channel in self.channels:
            channel.send(frame(Load(start, layout)))
        stage, capacity, ready = self._rank.load(Load(start, layout))
        for channel in self.channels:
            channel.patience = SILENT_SECONDS
        timeout = start.settings.engine_timeout or ready.step_timeout
        deadline = Deadline(timeout, capacity.step_tokens, self._lost)
        return ShardedWorker(stage, self.channels, deadline), capacity, ready

    def _spawn(self, count: int) -> tuple[list[socket.socket], str]:
        """They meet in a file with no name, which no one else can open and no crash can leave."""
        with tempfile.TemporaryFile() as file:
            store = os.dup(file.fileno())
        connections, self.processes = [], []
        for _ in range(count):
            ours, theirs = socket.socketpair()
            with theirs:
                self.processes.append(spawn_follower(theirs, also=[store]))
            connections.append(ours)
        return connections, f"/proc/self/fd/{store}"


class ShardedWorker:
    """Followers get a plan before rank 0 starts on it, and only a pipeline's last stage answers."""

    def __init__(self, stage: Stage, channels: list[Channel], deadline: Deadline) -> None:
        self.stage, self._channels, self._deadline = stage, channels, deadline
        self._last_stage = channels[-stage.place.ranks :]

    def forward(self, plan: StepPlan) -> None:
        self._deadline.begin(sum(plan.counts))
        framed = frame(Step(plan))
        for channel in self._channels:
            channel.send(framed)
        self.stage.forward(plan)

    def drafts(self) -> list[list[int]]:
        return self.stage.worker.drafts()

    def blank_masks(self) -> Masks:
        return self.stage.worker.blank_masks()

    def sample(self, masks: Masks | None) -> PendingStep:
        if masks is not None:
            framed = frame(StepMasks(len(masks), masks.tobytes()))
            for channel in self._last_stage:
                channel.send(framed)
        pending = self.stage.sample(masks)
        return Timed(pending if self.stage.place.last else self, self._deadline)

    def result(self) -> StepResult:
        """Of the oldest step in the pipeline."""
        message = self._last_stage[0].receive()
        assert isinstance(message, Result)
        return message.result
