"""A team of ranks whose first is this process, so that one start serves many models."""

import os
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from redshard_router.engine.grammars import Grammars
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.scheduler import Scheduler
from redshard_router.text.vocabulary import grammar_vocabulary
from redshard_server.parallel.leader import Team
from redshard_server.worker.startup import start_worker
from tests.models.common import Engine


@contextmanager
def running_team(ranks):
    """Where there is a GPU, they all share it."""
    causes = []

    def lost(cause):
        causes.append(cause)
        if len(causes) == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
            for process in team.processes:
                process.kill()

    def fail(*_):
        raise AssertionError(causes[0])

    signal.signal(signal.SIGUSR1, fail)
    team = Team(["cuda:0" if torch.cuda.is_available() else "cpu"] * ranks, 1, lost)
    try:
        yield team
    finally:
        causes.append("finished")
        dist.destroy_process_group()
        for process in team.processes:
            process.kill()
            process.wait()


class ShardedEngine(Engine):
    def __init__(self, team, layout, start):
        """Without a team, it is the unsharded engine."""
        load = partial(team.load, layout=layout) if team else start_worker
        self.worker, self.capacity, self.ready = load(start)
        grammars = Grammars(partial(grammar_vocabulary, Path(start.folder)))
        self.loop = StepLoop(Scheduler(self.capacity, grammars), self.worker)
