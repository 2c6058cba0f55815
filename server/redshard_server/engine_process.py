"""The engine's process, as its parent sees it. Its ranks on this node share its process group."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import Self

from redshard_router.settings import StartupError
from redshard_server.parallel.processes import adopt_orphans, spawn

_EXIT_SECONDS = 5


class ChildEngine:
    """Runs for the length of a `with` block."""

    def __init__(self, module: str, replica: int = 0, ranks: socket.socket | None = None) -> None:
        """Under torchrun, `ranks` is the socket that followers connect to."""
        self._module, self._replica = module, replica
        self._inherited = [ranks.fileno()] if ranks else []

    def spawn(self) -> None:
        self.channel, theirs = socket.socketpair()
        words = map(str, [self._replica, *self._inherited])
        with theirs:  # its own session keeps Ctrl-C from it
            self._process = spawn(
                self._module, theirs, *words, also=self._inherited, own_session=True
            )
        self._gone = False

    def kill(self) -> bool:
        """Whether all its ranks have gone, and with them their hold on the devices."""
        if not self._gone:  # afterwards, the group's number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            try:
                while self._process.poll() is not None:
                    if not os.waitpid(-self._process.pid, os.WNOHANG)[0]:
                        break
            except ChildProcessError:
                self._gone = True
        return self._gone

    def __enter__(self) -> Self:
        adopt_orphans()
        self.spawn()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.channel.close()
        # At those two it may be deep in an import, and has nothing to save.
        if not isinstance(error, StartupError | KeyboardInterrupt):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self.kill() and time.monotonic() < deadline:
            time.sleep(0.01)
