"""Running a generation for as long as its client listens, streamed or whole."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from redshard_router.api.generation import Generation
from redshard_router.api.journal import ID_HEADER, request_id
from redshard_router.api.service import Service
from redshard_router.api.types import ApiError, Event, GenerationRequest

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
# A reply about more tokens than this is worded in a thread, so that other streams keep moving.
_INLINE_TOKENS = 1024


class Reply(Protocol):
    """How a dialect words the events of one generation."""

    def stream(self, event: Event) -> bytes:
        """The server-sent events for one event. `event.last` ends the stream, even by an error."""

    def whole(self, events: Sequence[Event]) -> Response:
        """The response, from one event for each choice, in their order."""

    def failure(self, error: ApiError) -> Response:
        """The response in place of `whole`, if a choice failed."""


class GenerationResponse(Response):
    """Admits the request before any header is sent, so that a refusal has its own status."""

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        reply: Callable[[Generation], Reply],
        stream_headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._service = service
        self._request = request
        self._reply = reply
        self._stream_headers = stream_headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message left to receive is the disconnect.
        listening = asyncio.ensure_future(receive())
        listening.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not listening.done():
                raise
        finally:
            listening.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        named = {ID_HEADER: request_id(scope)}
        async with self._service.generate(self._request, scope) as generation:
            reply = self._reply(generation)
            if self._request.stream:
                await self._send_stream(generation, reply, {**self._stream_headers, **named}, send)
            else:
                response = await _whole(generation, reply)
                response.headers.update(named)
                await response(scope, receive, send)

    async def _send_stream(
        self, generation: Generation, reply: Reply, own: Mapping[str, str], send: Send
    ) -> None:
        headers = [*_STREAM_HEADERS, *((k.encode(), v.encode()) for k, v in own.items())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for event in generation.events():
            if event.prompt_scores:
                body = await asyncio.to_thread(reply.stream, event)
            else:
                body = reply.stream(event)
            await send({"type": "http.response.body", "body": body, "more_body": not event.last})


async def _whole(generation: Generation, reply: Reply) -> Response:
    events, tokens = [], 0
    async for event in generation.events():
        assert event.end is not None
        if event.end.error:
            return reply.failure(event.end.error)
        events.append(event)
        tokens += event.end.prompt_tokens + event.end.completion_tokens
    events.sort(key=lambda event: event.index)
    if tokens > _INLINE_TOKENS:
        return await asyncio.to_thread(reply.whole, events)
    return reply.whole(events)
