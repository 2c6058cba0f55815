"""Keeps an engine running: starts it, notices its death or silence, and starts another."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, cast

from msgspec.structs import replace

from redshard_router.messages import Failed, Ready, Start, ToApi, Update
from redshard_router.settings import StartupError
from redshard_router.wire import Unframer, frame

logger = logging.getLogger(__name__)

MAX_FAILURES = 5
"""Of engines in a row that end before they are given any work."""
RETRY_SECONDS = 1.0
_TICK = 0.1
_LONG_TURN, _LONGEST_REST = 0.002, 0.01
_SETTLED_SECONDS = 60
_EXIT_SECONDS = 30


class EngineProcess(Protocol):
    channel: socket.socket
    """To the process that was spawned last."""

    def spawn(self) -> None: ...

    def kill(self) -> bool:
        """Returns whether it has gone, and does not wait for that."""


class Listener(Protocol):
    name: str

    @property
    def busy(self) -> bool:
        """The engine owes an update."""

    def engine_ready(self, connection: "Connection") -> None: ...

    def engine_lost(self) -> None: ...

    def apply(self, update: Update) -> None: ...


class Connection(asyncio.Protocol):
    """The socket to one engine process."""

    def __init__(self, apply: Callable[[Update], None], patience: float) -> None:
        self.ready: Ready | None = None
        self.end: str | None = None
        self.used = False
        self.patience = patience
        self._asked = False
        self.silence = 0.0
        """Seconds for which it has owed a message."""
        self.changed = asyncio.Event()
        self._apply = apply
        self._unframer: Unframer[ToApi] = Unframer(ToApi)

    @property
    def is_open(self) -> bool:
        """The socket can close a moment before anyone is told."""
        return not self._transport.is_closing()

    def send(self, data: bytes) -> None:
        """The engine answers everything, an abort included."""
        if self.is_open:
            self.used, self._asked = self.ready is not None, True
            self._transport.write(data)

    def close(self, cause: str) -> None:
        self.end = self.end or cause
        self._transport.abort()
        self.changed.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the engine process has exited")

    def data_received(self, data: bytes) -> None:
        self.silence, self._asked, began = 0.0, False, time.monotonic()
        for message in self._unframer.feed(data):
            match message:
                case Update():
                    self._apply(message)
                case Ready():
                    self.ready = message
                    self.changed.set()
                case Failed():
                    self.close(message.message)
        asyncio.get_running_loop().call_soon(self._rest, began)  # behind the streams that woke

    def _rest(self, began: float) -> None:
        """A new request needs about ten turns of the loop, and a turn that writes to hundreds of
        streams is long. So a few short ones follow it, while the next tokens gather."""
        if (seconds := time.monotonic() - began) > _LONG_TURN and self.is_open:
            self._transport.pause_reading()
            rest = min(max(seconds, 2 * _LONG_TURN) / 4, _LONGEST_REST)  # timers count whole ms
            asyncio.get_running_loop().call_later(rest, self._resume)

    def _resume(self) -> None:
        if self.is_open:
            self._transport.resume_reading()

    async def watch(self, owes: Callable[[], bool]) -> None:
        """Until it is ready or has ended. Counting ticks forgives a pause of this process too."""
        while not self.changed.is_set():
            self.silence = self.silence + _TICK if self._asked or owes() else 0.0
            if self.silence > self.patience:
                self.close(f"the engine made no progress for {self.patience:.0f} seconds")
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self.changed.wait()
        if not self.end:
            self.changed.clear()


class Supervisor:
    def __init__(self, process: EngineProcess, start: Start, listener: Listener) -> None:
        self._process = process
        self._start = start
        self._listener = listener

    async def connect(self, patience: float = math.inf) -> None:
        """Tell the engine to load, without waiting for it to finish."""
        self._began = time.monotonic()
        _, self._connection = await asyncio.get_running_loop().create_unix_connection(
            lambda: Connection(self._listener.apply, patience), sock=self._process.channel
        )
        self._connection.send(frame(self._start))

    async def ready(self) -> Ready:
        """Raises StartupError."""
        await self._connection.watch(lambda: True)
        if self._connection.end or not self._connection.ready:
            raise StartupError(self._connection.end)
        return self._connection.ready

    def close(self, cause: str) -> None:
        """The engine exits at this."""
        self._connection.close(cause)

    async def keep_running(self, limits: Ready) -> str:
        """Call once the first engine is ready. Returns the cause if it gives up."""
        settings, listener, failures = self._start.settings, self._listener, 0
        step_seconds = settings.engine_timeout or limits.step_timeout
        load_seconds = _SETTLED_SECONDS + step_seconds + 3 * (time.monotonic() - self._began)
        # Open requests were admitted under the first engine's limit, so the next must match it.
        settings = replace(settings, max_model_len=limits.max_model_len)
        self._start = replace(self._start, settings=settings)
        while True:
            if not (connection := self._connection).end:
                connection.patience, since = step_seconds, time.monotonic()
                listener.engine_ready(connection)
                await connection.watch(lambda: listener.busy)
                listener.engine_lost()
                if connection.used or time.monotonic() - since > _SETTLED_SECONDS:
                    failures = -1
            if (failures := failures + 1) == MAX_FAILURES:
                await self._kill()
                return f"the engine failed to restart {failures} times: {connection.end}"
            logger.error("Restarting %s: %s", listener.name, connection.end)
            if not await self._kill():
                return f"the engine process cannot be killed: {connection.end}"
            await asyncio.sleep(failures * RETRY_SECONDS)
            self._process.spawn()
            await self.connect(load_seconds)
            await self._connection.watch(lambda: True)

    async def _kill(self) -> bool:
        """Its memory on the device is free only once it has gone."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while not (gone := self._process.kill()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return gone
