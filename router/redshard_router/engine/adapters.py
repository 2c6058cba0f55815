"""Lends the device's few adapter slots to the adapters that requests name."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from pathlib import Path

from redshard_router.engine.sequence import Sequence
from redshard_router.messages import Adapter, Request
from redshard_router.peft import Module, digest_of, read_adapter
from redshard_router.settings import StartupError

_NEED = attrgetter("users", "last_used")


@dataclass(eq=False)
class _Slot:
    index: int
    digest: str | None = None
    reading: Future[dict[str, Module]] | None = None
    """Until the adapter has gone into a plan."""
    users: int = 0
    last_used: int = 0


class AdapterSlots:
    """Files are read on another thread and sent in a plan, so no worker can fail on one."""

    def __init__(self, slots: int) -> None:
        self._slots = [_Slot(index) for index in range(slots)]
        self._by_digest: dict[str | None, _Slot] = {}
        self._loads: dict[int, dict[str, Module]] = {}
        self._clock = count(1)
        self._reader = ThreadPoolExecutor(1)

    def startable(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        """Those that need not wait for an adapter. Reading begins for the ones passed over.

        Each has first claim on a slot before those behind it. If that slot is in use it gets no
        new users, so it drains and nobody starves.
        """
        unclaimed, claims = dict.fromkeys(self._slots), dict[str, _Slot | None]()
        for sequence in waiting:
            if (adapter := sequence.request.adapter) is None:
                yield sequence
                continue
            if adapter.digest not in claims:
                claims[adapter.digest] = self._claim(adapter, unclaimed)
            if (slot := claims[adapter.digest]) and (not slot.reading or slot.reading.done()):
                yield sequence

    def fault(self, request: Request) -> str | None:
        """Why a startable request cannot have its adapter. The next one will try afresh."""
        if request.adapter is None:
            return None
        slot = self._by_digest[request.adapter.digest]
        if not (slot.reading and (error := slot.reading.exception())):
            return None
        self._assign(slot, None)
        return f"the adapter {request.adapter.name} cannot be read again: {error}"

    def hold(self, request: Request) -> None:
        if request.adapter:
            slot = self._by_digest[request.adapter.digest]
            slot.users += 1
            if slot.reading:
                self._loads[slot.index] = slot.reading.result()
                slot.reading = None

    def release(self, request: Request) -> None:
        if request.adapter:
            slot = self._by_digest[request.adapter.digest]
            slot.users -= 1
            if not slot.users:
                slot.last_used = next(self._clock)

    def of_step(self, entries: list[Sequence]) -> tuple[list[int], dict[int, dict[str, Module]]]:
        """`StepPlan.adapters` and `loads`."""
        if not (self._slots and any(adapters := [entry.request.adapter for entry in entries])):
            return [], {}
        loads, self._loads = self._loads, {}
        return [self._by_digest[a.digest].index if a else -1 for a in adapters], loads

    def _claim(self, adapter: Adapter, unclaimed: dict[_Slot, None]) -> _Slot | None:
        """Takes a slot out of `unclaimed`, and returns it unless it must drain first."""
        slot = self._by_digest.get(adapter.digest) or min(unclaimed, key=_NEED, default=None)
        if slot is None or slot not in unclaimed:
            return None
        del unclaimed[slot]
        if slot.digest != adapter.digest:
            if slot.users:
                return None
            self._assign(slot, adapter)
        return slot

    def _assign(self, slot: _Slot, adapter: Adapter | None) -> None:
        self._by_digest.pop(slot.digest, None)
        if slot.reading:
            slot.reading.cancel()
        slot.digest, slot.reading, slot.last_used = None, None, 0
        if adapter:
            slot.digest, slot.reading = adapter.digest, self._reader.submit(_read_again, adapter)
            self._by_digest[adapter.digest] = slot


def _read_again(adapter: Adapter) -> dict[str, Module]:
    modules = read_adapter(Path(adapter.folder))
    if digest_of(modules) != adapter.digest:
        raise StartupError("its files have changed since it was loaded")
    return modules
