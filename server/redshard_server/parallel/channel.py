"""One end of the socket between rank 0 and a follower, and its watch on the other end."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from redshard_router.messages import Failed
from redshard_router.wire import Unframer, frame
from redshard_server.parallel.messages import Beat, Message

SILENT_SECONDS = 10
"""After loading, an end that has not been heard for this long is stuck or cut off."""
SILENT = "has been silent"


class Channel:
    """Threads read and beat, so neither a long step nor a collective hides a loss.

    For the same reason a send waits only for the copy, and never for the other end's step.
    """

    def __init__(
        self, connection: socket.socket, lost: Callable[[str], None], patience: float
    ) -> None:
        """`lost` is called on another thread, with the end of a sentence about the other end."""
        self.patience = patience
        self._socket, self._sending = connection, threading.Lock()
        self._received: SimpleQueue[Message] = SimpleQueue()
        threading.Thread(target=lambda: lost(self._listen()), daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, framed: bytes) -> None:
        """A broken connection is left for `lost` to report."""
        with self._sending, suppress(OSError):
            self._socket.sendall(framed)

    def receive(self) -> Message:
        return self._received.get()

    def _beat(self) -> None:
        while True:
            self.send(frame(Beat()))
            time.sleep(1)

    def _listen(self) -> str:
        """Counting ticks forgives a pause of this process too."""
        unframer: Unframer[Message] = Unframer(Message)
        poll, silence = select.poll(), 0
        poll.register(self._socket, select.POLLIN)
        while silence < self.patience:
            if silence := 0 if poll.poll(1000) else silence + 1:
                continue
            try:
                if not (data := self._socket.recv(1 << 18)):
                    return "has exited"
                messages = unframer.feed(data)
            except ConnectionResetError:
                return "has exited"
            except (OSError, ValueError) as error:
                return f"cannot be heard: {error}"
            for message in messages:
                if isinstance(message, Failed):
                    return f"failed: {message.message}"
                if not isinstance(message, Beat):
                    self._received.put(message)
        return f"{SILENT} for {silence} seconds"
