"""Lends the device's few adapter slots to the adapters that requests name."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from pathlib import Path

from redshard_router.engine.plan import Load
from redshard_router.engine.sequence import Sequence
from redshard_router.messages import Adapter, Request
from redshard_router.peft import Module, digest_of, read_adapter
from redshard_router.settings import StartupError

LOAD_BYTES = 6 << 20
"""Of adapters, the host can upload about this much while the device runs a short step."""
_NEED = attrgetter("users", "last_used")


@dataclass(eq=False)
class _Slot:
    index: int
    digest: str | None = None
    reading: Future[dict[str, Module]] | None = None
    """Until all of the adapter has gone into plans."""
    sent: int = 0
    """How many of its modules have."""
    users: int = 0
    last_used: int = 0


class AdapterSlots:
    """Files are read on another thread and sent in a plan, so no worker can fail on one."""

    def __init__(self, slots: int) -> None:
        self._slots = [_Slot(index) for index in range(slots)]
        self._by_digest: dict[str | None, _Slot] = {}
        self._loads: list[Load] = []
        self._clock = count(1)
        self._reader = ThreadPoolExecutor(1)

    def startable(self, waiting: Iterable[Sequence], idle: bool) -> Iterator[Sequence]:
        """Those that need not wait for an adapter. Reading begins for the ones passed over.

        Each has first claim on a slot before those behind it. If that slot is in use it gets no
        new users, so it drains and nobody starves. Unless the device is `idle`, an adapter goes
        to it a little with each step, so that no stream stalls.
        """
        unclaimed, claims = dict.fromkeys(self._slots), dict[str, _Slot | None]()
        for sequence in waiting:
            if (adapter := sequence.request.adapter) is None:
                yield sequence
                continue
            if adapter.digest not in claims:
                claims[adapter.digest] = self._claim(adapter, unclaimed)
            if not (slot := claims[adapter.digest]):
                continue
            if not slot.reading or (slot.reading.done() and (idle or slot.reading.exception())):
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
            self._send(slot, math.inf)

    def release(self, request: Request) -> None:
        if request.adapter:
            slot = self._by_digest[request.adapter.digest]
            slot.users -= 1
            if not slot.users:
                slot.last_used = next(self._clock)

    def of_step(self, entries: list[Sequence]) -> list[int]:
        """`StepPlan.adapters`."""
        if not (self._slots and any(adapters := [entry.request.adapter for entry in entries])):
            return []
        return [self._by_digest[a.digest].index if a else -1 for a in adapters]

    def take_loads(self, length: float) -> list[Load]:
        """For a step that lasts as long as so many short ones."""
        room = LOAD_BYTES * length
        for slot in self._slots:
            room = self._send(slot, room)
        loads, self._loads = self._loads, []
        return loads

    def _send(self, slot: _Slot, room: float) -> float:
        """Adds a load of about so many bytes, if the slot has one. Returns the room left."""
        if room <= 0 or not slot.reading or not slot.reading.done() or slot.reading.exception():
            return room
        modules = slot.reading.result()
        self._loads.append(load := Load(slot.index, not slot.sent, {}))
        for name, module in islice(modules.items(), slot.sent, None):
            load.modules[name] = module
            if (room := room - len(module.a.data) - len(module.b.data)) <= 0:
                break
        slot.sent += len(load.modules)
        if slot.sent == len(modules):
            slot.reading = None
        return room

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
        slot.digest, slot.reading, slot.sent, slot.last_used = None, None, 0, 0
        if adapter:
            slot.digest, slot.reading = adapter.digest, self._reader.submit(_read_again, adapter)
            self._by_digest[adapter.digest] = slot


def _read_again(adapter: Adapter) -> dict[str, Module]:
    modules = read_adapter(Path(adapter.folder))
    if digest_of(modules) != adapter.digest:
        raise StartupError("its files have changed since it was loaded")
    return modules
