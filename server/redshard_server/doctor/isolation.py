"""Calls functions in a child process, so that a crash or a hang becomes a result."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from redshard_router.settings import StartupError
from redshard_server.parallel.processes import ENGINE_VARIABLES

_EXIT_SECONDS = 5
_LAST_WORDS = 600


class Failure(Exception):
    """The call raised, crashed or hung. The message says which."""


class Hang(Failure):
    """The call took longer than the timeout."""


class Sandbox:
    """One child serves call after call. A failure replaces it, as a GPU's errors are sticky."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._child: _Child | None = None

    def call(self, function: str, *arguments: object) -> Any:
        """`function` is "module:name", so that only the child imports it."""
        self._child = self._child or _Child()
        try:
            return self._child.call(function, arguments, self._timeout)
        except Failure:
            self.close()
            raise

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class _Child:
    def __init__(self) -> None:
        with ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._connection, theirs = map(stack.enter_context, Pipe())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={**ENGINE_VARIABLES, **os.environ},
            )
            theirs.close()
            self._files = stack.pop_all()

    def call(self, function: str, arguments: tuple[object, ...], timeout: float) -> Any:
        self._output.truncate(0)
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise Hang(f"gave no answer within --timeout {timeout:g}{self._last_words()}")
            error, result = self._connection.recv()
        except (EOFError, OSError):
            code = self._wait() or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Failure(f"crashed ({how}){self._last_words()}") from None
        if error:
            raise Failure(error)
        return result

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()
        if self._process.stdin:
            self._process.stdin.close()
        self._files.close()

    def _wait(self) -> int | None:
        """Not for long: even SIGKILL does not end a process that is stuck in a driver."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def _last_words(self) -> str:
        self._output.seek(0)
        text = _ending(self._output.read().decode(errors="replace"))
        return f" after printing: {text}" if text else ""


def _ending(text: str) -> str:
    """Whole words only, since a part of a path or a secret could not be recognised as one."""
    text = " ".join(text.split())
    return text if len(text) <= _LAST_WORDS else f"... {text[-_LAST_WORDS:].partition(' ')[2]}"


def _exit_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((None, pkgutil.resolve_name(function)(*arguments)))
        except StartupError as error:
            connection.send((str(error), None))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(place.filename)}:{place.lineno}"
            text = f"raised {type(error).__name__} at {where}: {_ending(str(error))}"
            connection.send((text, None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
