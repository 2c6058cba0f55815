"""The listening socket's life under uvicorn, from the first request to the drain."""

import asyncio
import socket
import sys

import uvicorn

from redshard_router.api.app import create_app
from redshard_router.api.service import Service

# Longer than the idle limit of common clients and load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75
_FAREWELL_SECONDS = 2
_ACCEPTS_IN_A_TURN = 32
_SWITCH_SECONDS = 0.0005
"""A thread that builds a prompt waits this long for the GIL, several times, while the loop streams.
Python's default is ten times as much."""


def with_copies(listeners: list[socket.socket]) -> list[socket.socket]:
    """libuv accepts one connection from each listener in a turn of the loop, and a turn that writes
    to hundreds of streams takes milliseconds. With one listener, new clients queue for seconds."""
    return listeners + [each.dup() for each in listeners for _ in range(1, _ACCEPTS_IN_A_TURN)]


class HttpServer(uvicorn.Server):
    """Serves until SIGINT, SIGTERM or the engine's end."""

    def __init__(self, service: Service) -> None:
        drain_seconds = service.settings.shutdown_timeout
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=service.settings.ssl_certfile,
            ssl_keyfile=service.settings.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._engine = service.engine
        self._drain_seconds = drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        await super().startup(sockets and with_copies(sockets))

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.stopped.done()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let open requests run to the deadline, then end them with an error."""
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.stop)
        await super().shutdown(sockets)
        if self.force_exit and (open_requests := self.server_state.tasks):  # A second Ctrl-C.
            self._engine.stop()
            await asyncio.wait(open_requests, timeout=_FAREWELL_SECONDS)
