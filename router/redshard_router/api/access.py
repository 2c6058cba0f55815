"""Who may use the server, and how many at once. Both checks come before the body is read."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from redshard_router.api.types import ApiError

OPEN_ROUTES = frozenset(
    {
        ("GET", "/"),
        ("GET", "/health"),
        ("GET", "/health/live"),
        ("GET", "/info"),
        ("GET", "/metrics"),
        ("GET", "/ping"),
        ("POST", "/ping"),
        ("GET", "/ui"),
        ("GET", "/version"),
    }
)
"""For probes, scrapers and the chat page. All else needs the key, even a path with no route."""

Refuse = Callable[[Request, Exception], Awaitable[Response]]


def route_path(scope: Scope) -> str:
    """The path that the router sees, which is the same with and without `--root-path` in front."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class KeyCheck:
    """Takes a key as a bearer token, or in `x-api-key` as Anthropic's clients send it."""

    def __init__(self, app: ASGIApp, keys: Collection[str], refuse: Refuse) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, method = self._app, "GET" if scope["method"] == "HEAD" else scope["method"]
        if (method, route_path(scope)) not in OPEN_ROUTES and not self._has_key(scope):
            error = HTTPException(
                401,
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                {"www-authenticate": "Bearer"},
            )
            answer = await self._refuse(Request(scope), error)
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return any(
            hmac.compare_digest(offered, known)
            for offered in map(_digest, _offered_keys(scope))
            for known in self._digests
        )


class LoadCheck:
    """Turns a generating request away while the queue is full, or while `limit` others are open.

    Under overload most requests end here, at a fraction of what it costs to parse one.
    """

    def __init__(
        self,
        app: ASGIApp,
        check_room: Callable[[], None],
        limit: int | None,
        paths: Collection[str],
        refuse: Refuse,
    ) -> None:
        self._app = app
        self._check_room = check_room
        self._limit = limit
        self._paths = paths
        self._refuse = refuse
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or route_path(scope) not in self._paths:
            await self._app(scope, receive, send)
            return
        try:
            self._check_room()
            if self._open == self._limit:
                why = f"the server is at its limit of {self._limit} concurrent requests"
                raise ApiError(429, why)
        except ApiError as error:
            await (await self._refuse(Request(scope), error))(scope, receive, send)
            return
        self._open += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= 1


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()


def _digest(key: bytes) -> bytes:
    """Digests are all one length, so the time to compare them does not tell the key's."""
    return hashlib.sha256(key).digest()
