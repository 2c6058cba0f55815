"""Which shardings a model allows, what each takes of a device, and which to use."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from redshard_kernels.paging import head_bytes
from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings, StartupError
from redshard_server.models.config import read_config, tensor_sizes
from redshard_server.models.families import Unsupported
from redshard_server.models.load import open_model
from redshard_server.models.place import Place
from redshard_server.parallel.messages import Layout
from redshard_server.worker.device import choose_dtype

WORKING_BYTES = 3 << 30
"""Allowed for activations, graphs and the runtime. The cache is later sized by measuring them."""
WANTED_CONTEXT = 32768
"""A default sharding has room for one sequence this long, if the model and the devices allow."""
_MOST_DEVICES = 64


class Footprint(NamedTuple):
    """What one rank holds."""

    weights: int
    token_bytes: float
    """Of KV cache, on average over the wanted context."""

    def tokens(self, memory: float) -> int:
        return int((memory - WORKING_BYTES - self.weights) / max(1, self.token_bytes))


def why_unshardable(folder: Path) -> str | None:
    try:
        if folder.is_dir():
            read_config(folder)
    except Unsupported as reason:
        return str(reason)
    return None


class Planner:
    """Declares the model on the meta device, which takes no memory and needs no weights."""

    def __init__(self, folder: Path, settings: Settings, device: torch.device) -> None:
        self._folder, self._settings, self._device = folder, settings, device
        self._checkpoint = open_model(folder, settings)
        self.config = config = self._checkpoint.config
        self._dtype = choose_dtype(settings, config.dtype, device)
        self._context = min(WANTED_CONTEXT, settings.max_model_len or config.max_length)
        self._footprint = cache(self._declare)

    def footprints(self, layout: Layout) -> list[Footprint]:
        """For each stage, that of its last rank, whose share is never the smaller."""
        tensor, stages = layout
        return [self._footprint(Place(tensor - 1, tensor, at, stages)) for at in range(stages)]

    def check(self, layout: Layout) -> Layout:
        heads, delta, layers = self.config.heads, self.config.delta, len(self.config.windows)
        if layout.tensor not in (sizes := tensor_sizes(self.config)):
            recurrent = f", {delta.key_heads} recurrent key heads" if delta else ""
            raise StartupError(
                f"--tensor-parallel-size {layout.tensor} cannot split {heads.query} heads"
                f"{recurrent} and {heads.kv} KV heads; these sizes can: "
                + ", ".join(map(str, sizes))
            )
        if layout.stages > layers:
            raise StartupError(
                f"--pipeline-parallel-size {layout.stages} cannot split {layers} layers; "
                f"any size up to {layers} can"
            )
        if layout.size > 1:  # so that a refusal comes before any rank starts
            self.footprints(layout)
        return layout

    def for_job(self, ranks: int, local_ranks: int) -> Layout:
        """torchrun has fixed the number of ranks. By default, only stages cross between nodes."""
        tensor, stages = self._settings.tensor_parallel_size, self._settings.pipeline_parallel_size
        within = max(size for size in tensor_sizes(self.config) if local_ranks % size == 0)
        tensor = tensor or (max(1, ranks // stages) if stages else within)
        layout = Layout(tensor, stages or max(1, ranks // tensor))
        if layout.size != ranks:
            raise StartupError(f"torchrun started {ranks} ranks, which {layout.flags} cannot use")
        return self.check(layout)

    def choose(self, devices: int, memory: float, fixed: Layout | None = None) -> Layout:
        """`memory` is our share of each device."""
        self._footprint(Place())  # a fault of the checkpoint is not one of a sharding
        roomiest = None
        for layout in self._fitting([fixed] if fixed else self._layouts(devices), memory):
            if self._tokens(layout, memory) >= self._context:
                return layout
            roomiest = max(roomiest or layout, layout, key=lambda one: self._tokens(one, memory))
        if roomiest:
            return roomiest
        have = fixed.size if fixed else devices
        raise StartupError(
            f"the model does not fit: its weights take {_gib(self._footprint(Place()).weights)}, "
            f"and {_gib(have * memory)} of {have} {'GPU' if have == 1 else 'GPUs'} may be used"
            + "".join(f". {remedy}" for remedy in self._remedies(devices, memory, fixed))
        )

    def _remedies(self, devices: int, memory: float, fixed: Layout | None) -> Iterator[str]:
        if layout := self._smallest(max(devices, _MOST_DEVICES), memory):
            yield f"It would fit on {layout.size} such GPUs, with {layout.flags}"
        for quantize in ("int8", "int4"):
            with suppress(StartupError):
                settings = replace(self._settings, quantize=quantize)
                other = Planner(self._folder, settings, self._device)
                if other._smallest(fixed.size if fixed else devices, memory):
                    yield f"It would fit here with --quantize {quantize}, which costs accuracy"
                    return

    def _smallest(self, devices: int, memory: float) -> Layout | None:
        fitting = self._fitting(self._layouts(devices), memory - WORKING_BYTES)
        return next(fitting, None)

    def _layouts(self, devices: int) -> list[Layout]:
        """Best first. A pipeline comes last, as it makes no single request faster."""
        layouts = (
            Layout(tensor, stages)
            for tensor in tensor_sizes(self.config)
            for stages in range(1, min(devices // tensor, len(self.config.windows)) + 1)
        )
        return sorted(layouts, key=lambda layout: (layout.stages > 1, layout.size, layout.stages))

    def _fitting(self, layouts: Iterable[Layout], memory: float) -> Iterator[Layout]:
        """Those that have room for the weights, and at whose cuts the weight format can split."""
        for layout in layouts:
            with suppress(StartupError):
                enough = layout.size * memory > self._footprint(Place()).weights
                if enough and all(part.weights < memory for part in self.footprints(layout)):
                    yield layout

    def _tokens(self, layout: Layout, memory: float) -> int:
        return min(part.tokens(memory) for part in self.footprints(layout))

    def _declare(self, place: Place) -> Footprint:
        meta, context = torch.device("meta"), min(self._context, self.config.max_length)
        model = self._checkpoint.declare(self.config, self._dtype, meta, TorchOps(), place)
        held = sum(min(window or context, context) for window in model.windows) / context
        _, kv, size = model.heads
        head = head_bytes(size, self._dtype, self._settings.kv_cache_dtype == "int8")
        return Footprint(model.weight_bytes, held * 2 * kv * head)


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
