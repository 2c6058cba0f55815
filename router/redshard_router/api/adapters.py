"""The adapters that requests may name, each checked against the model before it is offered."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from redshard_router.api.types import ApiError
from redshard_router.messages import Adapter, AdapterRoom, Ready
from redshard_router.peft import digest_of, read_adapter
from redshard_router.settings import Settings, StartupError

DEFAULT_SLOTS = 8
DEFAULT_RANK = 16


class Offered(NamedTuple):
    adapter: Adapter
    source: str
    """The folder or hub id, as it was given."""
    rank: int
    shapes: dict[str, tuple[int, int]]


class Adapters:
    def __init__(self, settings: Settings, resolve: Callable[[str], Path]) -> None:
        """Reads those of the command line. `resolve` finds the folder for a source."""
        self._resolve = resolve
        self._taken = settings.served_model_name or (settings.model,)
        self._reading = asyncio.Lock()
        given = (module.partition("=") for module in settings.lora_modules)
        self.offered = {name: self._read(name, source) for name, _, source in given}
        self.room = self._room(settings)

    def bind(self, limits: Ready) -> None:
        """Checks those against the model, now that it is loaded."""
        self._adaptable = limits.adaptable
        for offered in self.offered.values():
            self._check(offered)

    async def load(self, name: str, source: str, replacing: bool) -> None:
        """Requests that have begun keep the adapter that they began with."""
        async with self._reading:
            if name in self.offered and not replacing:
                cause = f"{name} is already loaded; set load_inplace to replace it"
                raise ApiError(400, cause, "lora_name")
            try:
                self._check(offered := await asyncio.to_thread(self._read, name, source))
            except StartupError as error:
                raise ApiError(400, str(error)) from error
            self.offered[name] = offered

    def unload(self, name: str) -> None:
        if self.offered.pop(name, None) is None:
            raise ApiError(404, f"no adapter is called {name}", "lora_name")

    def _read(self, name: str, source: str) -> Offered:
        try:
            if name in self._taken:
                raise StartupError("that name stands for the base model")
            modules = read_adapter(folder := self._resolve(source))
        except StartupError as error:
            raise StartupError(f"the adapter {name}: {error}") from error
        shapes = {key: (module.b.shape[0], module.a.shape[1]) for key, module in modules.items()}
        rank = max(module.a.shape[0] for module in modules.values())
        return Offered(Adapter(name, str(folder), digest_of(modules)), source, rank, shapes)

    def _room(self, settings: Settings) -> AdapterRoom | None:
        known = self.offered.values()
        rank = max((offered.rank for offered in known), default=0)
        slots = settings.max_loras or DEFAULT_SLOTS
        if settings.max_lora_rank:
            for offered in known:
                _check_rank(offered, settings.max_lora_rank)
        if settings.allow_runtime_lora_updating:
            return AdapterRoom(slots, settings.max_lora_rank or max(rank, DEFAULT_RANK))
        modules = frozenset(module for offered in known for module in offered.shapes)
        return AdapterRoom(min(slots, len(known)), rank, modules) if known else None

    def _check(self, offered: Offered) -> None:
        assert self.room
        _check_rank(offered, self.room.rank)
        for module, shape in offered.shapes.items():
            about = f"the adapter {offered.adapter.name}: {module}"
            if module not in self._adaptable:
                raise StartupError(f"{about} is not a module that can be adapted in this model")
            if shape != (ours := tuple(self._adaptable[module])):
                raise StartupError(f"{about} has shape {shape}, but this model's has {ours}")


def _check_rank(offered: Offered, most: int) -> None:
    if offered.rank > most:
        raise StartupError(
            f"the adapter {offered.adapter.name} has rank {offered.rank}, "
            f"but --max-lora-rank is {most}"
        )
