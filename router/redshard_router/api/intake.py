"""What happens to each request before its route. Plain ASGI, which lets disconnects through."""

import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ARRIVED = "redshard.arrived"
"""The scope's key for the time of arrival, by `time.monotonic`."""
MARKS = "redshard.marks"
"""Its key for the count of marks in the body, once that has been read."""

MAX_MARKS = 1 << 20
"""Parsing holds up every stream, for a time that follows a body's values more than its bytes.
Each value comes after a mark."""
_MARKS = b",:[{"


class Intake:
    """Notes the time of arrival, and stops reading a body that passes a cap."""

    def __init__(self, app: ASGIApp, max_bytes: int, context: int) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._max_marks = max(MAX_MARKS, 4 * context)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ARRIVED] = time.monotonic()
        size = scope[MARKS] = 0

        async def receive_capped() -> Message:
            nonlocal size
            message = await receive()
            body = message.get("body", b"")
            size += len(body)
            scope[MARKS] += len(body) - len(body.translate(None, _MARKS))
            if size > self._max_bytes:
                raise HTTPException(413, f"the request body is over {self._max_bytes} bytes")
            if scope[MARKS] > self._max_marks:
                many = f"{self._max_marks} commas, colons and opening brackets"
                raise HTTPException(413, f"the request body has over {many}; split the request")
            return message

        await self._app(scope, receive_capped, send)
