"""The bound on work that has been accepted and has not started."""

from redshard_router.api.types import ApiError
from redshard_router.messages import Request
from redshard_router.settings import Settings


class Backlog:
    """Refuses once it is full, whatever the request's size, so large ones are not starved."""

    def __init__(self, settings: Settings) -> None:
        self._most = settings.max_num_queued_reqs
        self._most_tokens = settings.max_num_queued_tokens
        self._lengths: dict[int, int] = {}
        self._tokens = 0

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._lengths

    def check(self) -> None:
        if len(self._lengths) >= self._most:
            raise ApiError(429, f"the server is overloaded: {len(self._lengths)} requests wait")
        if self._tokens >= self._most_tokens:
            raise ApiError(429, f"the server is overloaded: {self._tokens} prompt tokens wait")

    def add(self, request: Request) -> None:
        self._lengths[request.id] = len(request.prompt)
        self._tokens += len(request.prompt)

    def remove(self, request_id: int) -> bool:
        """Returns whether it was there."""
        length = self._lengths.pop(request_id, 0)
        self._tokens -= length
        return length > 0
