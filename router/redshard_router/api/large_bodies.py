"""Validating a body of very many values takes long enough to pause streams, so a thread does it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from redshard_router.api.intake import MARKS

INLINE_MARKS = 1 << 14
"""A body with this many takes about ten milliseconds at worst."""


def route_class(paths: Collection[str]) -> type[APIRoute]:
    """The functions of these routes may run on another thread, and so must change nothing.

    A `GenerationResponse` only begins its work once it is sent, which is on the main loop.
    """
    # Each further thread would take another turn at the GIL from the loop.
    thread = ThreadPoolExecutor(1, "large-body")

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handle_aside(request: Request) -> Response:
                try:
                    await request.body()
                except ClientDisconnect as error:
                    raise HTTPException(400, "the request body was cut short") from error
                if request.scope[MARKS] <= INLINE_MARKS:
                    return await handle(request)
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(thread, lambda: asyncio.run(handle(request)))

            return handle_aside if self.path in paths else handle

    return Route
