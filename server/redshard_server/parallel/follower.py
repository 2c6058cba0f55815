"""A rank after the first: `python -m redshard_server.parallel.follower FD [FOLDER [DRAFT]]`."""

import gc
import logging
import math
import os
import signal
import socket
import sys
import threading
from functools import partial
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from redshard_router.engine.plan import StepPlan
from redshard_router.wire import frame
from redshard_server.failures import explain
from redshard_server.logs import configure_logging, log_as_json
from redshard_server.parallel.channel import SILENT, SILENT_SECONDS, Channel
from redshard_server.parallel.messages import Load, Result, Seat, Step, StepMasks
from redshard_server.parallel.processes import die_with_parent
from redshard_server.parallel.rank import Rank
from redshard_server.parallel.stage import Stage
from redshard_server.parallel.torchrun import find_job, outward_interface


def _follow(connection: socket.socket, channel: Channel, *folders: str) -> NoReturn:
    """Under torchrun, `folders` are this node's copies of the model and of any draft model."""
    seat, job = channel.receive(), find_job() if folders else None
    assert isinstance(seat, Seat)
    if job:
        seat = replace(seat, interface=outward_interface([connection]) or seat.interface)
    rank = Rank(seat, job)
    while True:
        match channel.receive():
            case Load(start, layout):
                if start.settings.json_output:
                    log_as_json()
                if folders:
                    draft = folders[1] if start.draft_folder and folders[1:] else start.draft_folder
                    start = replace(start, folder=folders[0], draft_folder=draft)
                stage, _, _ = rank.load(Load(start, layout))
                gc.freeze()
                channel.patience = SILENT_SECONDS
            case Step(plan):
                _step(stage, plan, channel)


def _step(stage: Stage, plan: StepPlan, channel: Channel) -> None:
    stage.forward(plan)
    place, masks = stage.place, None
    if plan.masked and place.last:
        message = channel.receive()
        assert isinstance(message, StepMasks)
        masks = np.frombuffer(bytearray(message.words), np.int32).reshape(message.count, -1)
    pending = stage.sample(masks)
    if place.last and not place.first and place.rank == 0:
        channel.send(frame(Result(pending.result())))


def _leave(leader: int | None, cause: str) -> None:
    """Where rank 0 is the parent, ending it if frozen has it restarted without further waiting."""
    if leader == os.getppid() and cause.startswith(SILENT):
        os.kill(leader, signal.SIGKILL)
    os._exit(0)


def main() -> None:
    die_with_parent()
    configure_logging()
    logging.disable(logging.INFO)  # rank 0 speaks for all
    descriptor, *folders = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    channel = Channel(connection, partial(_leave, None if folders else os.getppid()), math.inf)
    try:
        _follow(connection, channel, *folders)
    except Exception as error:
        channel.send(frame(explain(error)))
        threading.Event().wait()  # an exit would break rank 0's collective before it has read this


if __name__ == "__main__":
    main()
