"""One client's request in flight: the events of all its choices, in one stream."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence

from redshard_router.api.types import End, Event, GenerationRequest
from redshard_router.messages import Request


class Generation:
    def __init__(
        self, asked: GenerationRequest, requests: Sequence[Request], model: str, arrived: float
    ) -> None:
        self.asked = asked
        self.requests = requests
        """What the engine was asked, for each choice."""
        self.model = model
        """The name of the adapter that answers, or else of the model."""
        self.arrived = arrived
        self.ends: list[End] = []
        self._loop = asyncio.get_running_loop()
        self._news: deque[Callable[[], Event]] = deque()
        self._reader: asyncio.Future[None] | None = None

    def announce(self, take: Callable[[], Event]) -> None:
        """A choice has news. The reader takes it when it is ready, with all that came since."""
        self._news.append(take)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def events(self) -> AsyncIterator[Event]:
        news, remaining = self._news, len(self.requests)
        while remaining:
            if not news:
                self._reader = self._loop.create_future()
                await self._reader
            event = news.popleft()()
            if event.end is not None:
                remaining = 0 if event.end.error else remaining - 1
                event.last = not remaining
            yield event
