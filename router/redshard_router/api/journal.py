"""One record of each generating request, for the log and for traces. It holds no client's text.

A record is made once, when the request has ended, so a token costs nothing here.
"""

import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from starlette.datastructures import Headers
from starlette.types import Scope

from redshard_router.api.access import route_path
from redshard_router.api.generation import Generation
from redshard_router.api.intake import ARRIVED
from redshard_router.api.metrics import Outcome
from redshard_router.settings import Settings

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
_ID = "redshard.request_id"
_PLAIN_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_WORST_FIRST: Sequence[Outcome] = ("error", "abort", "length", "stop")


class Record(Struct, frozen=True, kw_only=True):
    """Tokens are summed over the choices. The phases are those of the choice that took longest."""

    request_id: str
    route: str
    model: str | None = None
    """Absent if it was refused, since the name that it asked for is a client's text."""
    outcome: Outcome
    error_status: int | None = None
    seconds: float
    choices: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    admission_seconds: float = 0.0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


Sink = Callable[[Record, Mapping[str, str]], None]
"""Takes a record, and the request's headers."""


def request_id(scope: Scope) -> str:
    """The client's or the gateway's own, if it is short and plain."""
    if _ID not in scope:
        given = Headers(scope=scope).get(ID_HEADER, "")
        scope[_ID] = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(16)
    return str(scope[_ID])


def _log(record: Record, headers: Mapping[str, str]) -> None:
    fields = {k: round(v, 6) if isinstance(v, float) else v for k, v in asdict(record).items()}
    logger.info("Request ended", extra={"fields": fields})


class Journal:
    def __init__(self, settings: Settings) -> None:
        self._sinks: list[Sink] = []
        wanted = settings.enable_log_requests
        if wanted or (wanted is None and settings.json_output):
            self._sinks.append(_log)
        if endpoint := settings.otlp_traces_endpoint:
            from redshard_router.api.spans import Spans

            self._sinks.append(Spans(endpoint, settings.otlp_service_name))

    def refused(self, scope: Scope, outcome: Outcome, status: int | None = None) -> None:
        """The request never reached the engine."""
        if self._sinks:
            self._write(scope, outcome=outcome, error_status=status)

    def ended(self, scope: Scope, generation: Generation) -> None:
        if not self._sinks:
            return
        ends = generation.ends
        worst = min(ends, key=lambda end: _WORST_FIRST.index(end.reason))
        last = max(ends, key=lambda end: end.seconds)
        self._write(
            scope,
            model=generation.model,
            outcome=worst.reason,
            error_status=worst.error.status if worst.error else None,
            choices=len(ends),
            prompt_tokens=sum(end.prompt_tokens for end in ends),
            cached_tokens=sum(end.cached_tokens for end in ends),
            completion_tokens=sum(end.completion_tokens for end in ends),
            admission_seconds=last.admission_seconds,
            queue_seconds=last.queue_seconds,
            prefill_seconds=last.prefill_seconds,
            decode_seconds=last.decode_seconds,
        )

    def _write(self, scope: Scope, **fields: Any) -> None:
        # A request that is turned away at the door has no time of arrival.
        seconds = time.monotonic() - scope[ARRIVED] if ARRIVED in scope else 0.0
        record = Record(
            request_id=request_id(scope), route=route_path(scope), seconds=seconds, **fields
        )
        for sink in self._sinks:
            sink(record, Headers(scope=scope))
