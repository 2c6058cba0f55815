"""The engine process: `python -m redshard_server.engine_main FD REPLICA [LISTENER_FD]`."""

import gc
import os
import select
import socket
import sys
import threading
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from redshard_router.engine.grammars import Grammars
from redshard_router.engine.link import Link
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.scheduler import Scheduler
from redshard_router.messages import Failed, Start
from redshard_router.text.vocabulary import grammar_vocabulary
from redshard_server.failures import explain
from redshard_server.logs import configure_logging, log_as_json
from redshard_server.parallel.engine import start_engine
from redshard_server.parallel.processes import die_with_parent
from redshard_server.parallel.torchrun import find_job


def _exit_with_parent(connection: socket.socket) -> None:
    """Works while loading or in a long step too, when nothing reads the socket."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _fail(link: Link, failure: Failed) -> NoReturn:
    """From any thread. An orderly exit could wait for ever on a collective."""
    with suppress(ConnectionError):
        link.send(failure)
    os._exit(1)


def _run(link: Link, replica: int, listener: int | None = None) -> None:
    (start,) = link.receive(wait=True)
    assert isinstance(start, Start)
    if start.settings.json_output:
        log_as_json()
    grammars = Grammars(partial(grammar_vocabulary, Path(start.folder), eos=start.eos))
    if job := find_job() if listener else None:
        job.listener = socket.socket(fileno=listener)
    worker, capacity, ready, device = start_engine(
        start, replica, job, lost=lambda cause: _fail(link, Failed(cause))
    )
    wait([grammars.vocabulary])
    scheduler = Scheduler(capacity, grammars, start.settings.enable_prefix_caching)
    gc.collect()
    gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
    link.send(ready)
    StepLoop(scheduler, worker, overlap=device.type == "cuda").serve(link)


def main() -> None:
    die_with_parent()
    configure_logging()
    connection = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    link = Link(connection)
    try:
        _run(link, *map(int, sys.argv[2:]))
    except ConnectionError:
        os._exit(0)
    except Exception as error:
        _fail(link, explain(error))


if __name__ == "__main__":
    main()
