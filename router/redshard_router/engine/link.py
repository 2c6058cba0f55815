"""The engine's end of the socket to the API process. A step never waits on it."""

import select
import socket
import threading
from contextlib import suppress

from redshard_router.messages import ToApi, ToEngine
from redshard_router.wire import Unframer, frame


class Link:
    """Raises ConnectionError once the API process has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unframer: Unframer[ToEngine] = Unframer(ToEngine)
        self._unsent = bytearray()
        self._sending = threading.RLock()

    def send(self, message: ToApi) -> None:
        """Any thread may call this."""
        with self._sending:
            self._unsent += frame(message)
            self._flush()

    def receive(self, wait: bool) -> list[ToEngine]:
        """Every message that has arrived; with `wait`, at least one."""
        messages: list[ToEngine] = []
        while True:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                if messages or not wait:
                    return messages
                select.select([self._socket], [self._socket] if self._unsent else [], [])
                self._flush()
                continue
            if not data:
                raise ConnectionError("the API process has gone")
            messages += self._unframer.feed(data)

    def _flush(self) -> None:
        with self._sending, suppress(BlockingIOError):
            del self._unsent[: self._socket.send(self._unsent)]
