"""The way from the service to the engines: one queue bound and one health for all replicas."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from redshard_router.api.backlog import Backlog
from redshard_router.api.choice import Choice
from redshard_router.api.exposition import Family
from redshard_router.api.metrics import Metrics
from redshard_router.api.peer_metrics import adapter_family
from redshard_router.api.quarantine import Records
from redshard_router.api.replica import Replica
from redshard_router.api.routing import route
from redshard_router.api.supervisor import EngineProcess
from redshard_router.api.types import ApiError
from redshard_router.messages import Ready, Start

logger = logging.getLogger(__name__)


class EngineClient:
    def __init__(self, processes: Sequence[EngineProcess], start: Start, metrics: Metrics) -> None:
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the cause, once no engine can serve any more."""
        self.metrics = metrics
        self.backlog = Backlog(start.settings)
        self.deaths = Records()
        self.fatal_prompts: set[int] = set()
        self._replicas = [Replica(at, process, start, self) for at, process in enumerate(processes)]
        self._caching = start.settings.enable_prefix_caching
        self._supervising: list[asyncio.Task[None]] = []
        if start.adapters:
            metrics.adapters = partial(self._adapters_in_use, start.adapters.slots)

    async def start(self) -> None:
        """Tell the engines to load, without waiting for them to finish."""
        for replica in self._replicas:
            await replica.supervisor.connect()

    async def ready(self) -> Ready:
        """The limits within which any replica can take any request, and the size of all pools."""
        each = await asyncio.gather(*(replica.supervisor.ready() for replica in self._replicas))
        limits = replace(
            each[0],
            max_model_len=min(own.max_model_len for own in each),
            kv_tokens=sum(own.kv_tokens for own in each),
        )
        self._page_size = limits.page_size
        for replica, own in zip(self._replicas, each, strict=True):
            replica.metrics.kv_tokens = own.kv_tokens
            replica.seen.pages = own.kv_tokens // own.page_size if self._caching else 0
            self._supervising.append(asyncio.create_task(self._supervise(replica, limits)))
        return limits

    def check_alive(self) -> None:
        if self.stopped.done():
            raise ApiError(503, self.stopped.result())

    def check_ready(self) -> None:
        self.check_alive()
        troubles = [replica.trouble for replica in self._replicas]
        if all(troubles):
            raise ApiError(503, str(troubles[0]))

    def check_room(self) -> None:
        self.check_alive()
        self.backlog.check()

    def submit(self, choices: Sequence[Choice]) -> None:
        self.check_room()
        for choice in choices:
            self.backlog.add(choice.request)
        self._place(choices)

    def abort(self, request_id: int) -> None:
        """End a choice that nobody waits for. One that has ended is left alone."""
        for replica in self._replicas:
            replica.abort(request_id)

    def stop(self, cause: str = "the server is shutting down") -> None:
        """Fail every open choice and close the sockets, at which the engines exit."""
        if self.stopped.done():
            return
        self.stopped.set_result(cause)
        for task in self._supervising:
            task.cancel()
        for replica in self._replicas:
            replica.stop(cause)

    def rehome(self) -> None:
        """Move what waits at a replica that cannot take it, if there is a better place."""
        for replica in self._replicas:
            if replica not in self._targets():
                self._place(replica.hand_over())

    def _targets(self) -> list[Replica]:
        """If none takes work now, choices wait at one that will."""
        living = [replica for replica in self._replicas if not replica.retired]
        return [replica for replica in living if replica.takes_work] or living

    def _place(self, choices: Sequence[Choice]) -> None:
        if len(self._replicas) == 1:
            self._replicas[0].add(choices)
            return
        # The choices of one prompt stay together, and compute it once.
        for _, group in groupby(choices, lambda choice: id(choice.request.prompt)):
            together = list(group)
            route(together[0].request, self._page_size, self._targets()).add(together)

    def _adapters_in_use(self, slots: int) -> Family:
        running, waiting = set[str](), set[str]()
        for replica in self._replicas:
            for request in (choice.request for choice in replica.choices):
                if request.adapter:
                    (waiting if request.id in self.backlog else running).add(request.adapter.name)
        return adapter_family(slots, running, waiting)

    async def _supervise(self, replica: Replica, limits: Ready) -> None:
        try:
            cause = await replica.supervisor.keep_running(limits)
        except Exception as error:  # or open requests would wait for ever
            cause = f"the engine cannot be restarted: {error!r}"
        if all(other.retired for other in self._replicas if other is not replica):
            self.stop(cause)
        else:
            logger.error("Going on without %s: %s", replica.name, cause)
            replica.retire(cause)
            self.rehome()
