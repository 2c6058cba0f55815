"""`redshard tune`: starts the engine as `serve` would, and has it measure everything."""

import signal
import sys
from contextlib import nullcontext

from msgspec.structs import replace

from redshard_router.messages import Failed, Start, ToApi
from redshard_router.settings import Settings, StartupError
from redshard_router.wire import Unframer, frame
from redshard_server.cli.arguments import UsageError
from redshard_server.engine_process import ChildEngine
from redshard_server.hub import resolve
from redshard_server.parallel.processes import die_with_parent
from redshard_server.parallel.torchrun import find_job
from redshard_server.serve import ENGINE_MODULE

_ANY_VOCABULARY = 2**30


def tune(settings: Settings) -> int:
    if settings.device == "cpu":
        raise UsageError("there is nothing to tune on the CPU")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # 0 would mean done.
    if job := find_job():
        die_with_parent()
        if job.rank:
            return job.follow(resolve(settings))
    with (
        job.listen() if job else nullcontext() as ranks,
        ChildEngine(ENGINE_MODULE, ranks=ranks) as child,
    ):
        folder = resolve(settings)
        settings = replace(settings.without_secrets(), device="cuda", retune=True)
        child.channel.sendall(frame(Start(settings, str(folder), _ANY_VOCABULARY)))
        unframer: Unframer[ToApi] = Unframer(ToApi)
        while data := child.channel.recv(1 << 16):
            for reply in unframer.feed(data):
                if isinstance(reply, Failed):
                    raise StartupError(reply.message)
                return 0
    raise StartupError("the engine died. Another run leaves out the trial that was under way")
