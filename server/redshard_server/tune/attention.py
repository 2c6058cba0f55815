"""Contests between the attention kernel's sweeps, and between it and a flash kernel."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from redshard_kernels.attention.base import Attention, Layout
from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.paging import empty_caches
from redshard_kernels.tuning import Sweep, Tuning
from redshard_kernels.types import PAGE_SIZE, LayerCache, Softmax
from redshard_server.tune.rig import Rig
from redshard_server.tune.search import doubled, restaged
from redshard_server.tune.store import Faulted, Key, Watch
from redshard_server.worker.attention_setup import AttentionSetup

Step = Sequence[tuple[int, int]]
"""Each request's cached tokens, and its new ones."""

_DECODES: list[Step] = [
    *([(context, 1)] for context in (200, 1000, 5000, 30_000)),
    *(
        [(mean // 2 + mean * index // count, 1) for index in range(count)]
        for count, mean in ((8, 3000), (48, 1000), (200, 300))
    ),
]
_PROMPTS: list[Step] = [[(0, 3000)], [(0, 150), (0, 600)], [(700, 250)], [(12_000, 500)]]
_CACHE_BYTES = 1 << 29
_GUESSES = {
    "narrow": [Sweep(lanes=16, keys=keys, warps=4, stages=2, waves=2) for keys in (64, 32)],
    "wide": [Sweep(128, 64, warps=8, stages=2, waves=1), Sweep(64, 64, warps=4, stages=2, waves=2)],
}
SWEEPS = tuple(_GUESSES)
_FLASH_MARGIN = 0.95
"""Steps that use a flash kernel have no graph, so it has to gain more than a little."""


def attention_key(setup: AttentionSetup, choice: str) -> Key:
    windows = " ".join(map(str, sorted(set(setup.windows))))
    softmax = "plain" if setup.plain else "capped"
    dtype = f"{setup.dtype} over int8" if setup.int8 else str(setup.dtype)
    return ("attention", dtype, *setup.heads, f"windows {windows}", softmax, choice)


class Workload:
    """Times steps over a cache of random keys."""

    def __init__(self, rig: Rig, setup: AttentionSetup) -> None:
        self.rig, self.setup = rig, setup

    def seconds(self, backend: Attention, steps: list[Step], graph: bool = True) -> float:
        """For all layers, each step once."""
        return sum(
            self.setup.windows.count(window)
            * self.rig.timer(self.bind(backend, steps, window), graph)
            for window in set(self.setup.windows)
        )

    def faster_backend(self, tuning: Tuning, watch: Watch) -> str | None:
        """None if there is no flash kernel to compare with."""
        ours = self.setup.triton(tuning)
        with suppress(Faulted), watch("flash attention"):
            if flash := self.setup.flash("flash", ours)[0]:
                theirs, own = (self.seconds(b, _PROMPTS, graph=False) for b in (flash, ours))
                return "flash" if theirs < _FLASH_MARGIN * own else "triton"
        return None

    def bind(self, backend: Attention, steps: list[Step], window: int) -> Callable[[], object]:
        heads, device, cache = self.setup.heads, self.rig.device, self._cache
        calls, used = [], 0
        for step in steps:
            starts, counts = np.array(step[: self.setup.max_rows], np.int32).T
            rows = np.arange(len(starts), dtype=np.int32)
            layout = Layout(rows, starts, counts, int(counts.sum()), window=window)
            needed = (starts + counts) // PAGE_SIZE + 1
            firsts = used + needed.cumsum() - needed
            pages = (firsts[:, None] + np.arange(needed.max() // 16 * 16 + 16)) % len(cache.keys)
            used += int(needed.sum())
            shifts = (starts - layout.firsts[:-1]).repeat(counts)
            tables, bind = backend.prepare(layout)
            *copies, positions, table = (
                torch.from_numpy(array).to(device, torch.int32)
                for array in (*tables, np.arange(layout.tokens) + shifts, pages)
            )
            shape = layout.tokens, heads.query, heads.size
            queries = torch.randn(shape, dtype=self.rig.dtype, device=device)
            calls.append(partial(bind(copies, positions, table), queries, cache, Softmax()))
        return lambda: [call() for call in calls]

    @cached_property
    def _cache(self) -> LayerCache:
        heads, like = self.setup.heads, torch.empty(0, dtype=self.rig.dtype, device=self.rig.device)
        pages = _CACHE_BYTES // (2 * heads.kv * PAGE_SIZE * heads.size * like.itemsize)
        (cache,) = empty_caches(1, pages, heads, like, self.setup.int8)
        for half in cache:
            if half is not None:
                half.normal_() if half.is_floating_point() else half.random_(-2, 3)
        return cache


class SweepContest:
    worth = 0.4
    """Attention's share grows with the load and the context, from nothing to most of a step."""

    def __init__(self, workload: Workload, tuning: Tuning, kind: str) -> None:
        self.workload, self.tuning, self.kind, self.setup = workload, tuning, kind, workload.setup
        self.key = attention_key(self.setup, kind)
        self.steps = _DECODES if kind == "narrow" else _PROMPTS
        self.sweeps = dict(zip(SWEEPS, self.setup.triton(tuning).sweeps, strict=True))
        self.starts = [self.sweeps[kind], *_GUESSES[kind]]

    def neighbours(self, sweep: Sweep) -> list[Sweep]:
        near = doubled(sweep, keys=(PAGE_SIZE, 128)) + restaged(sweep, most=4)
        if self.kind == "narrow":
            return near + doubled(sweep, waves=(1, 8), warps=(1, 8))
        lanes = (2 * self.sweeps["narrow"].lanes, 256)
        return near + doubled(sweep, lanes=lanes, waves=(1, 4), warps=(2, 8))

    def launch(self, sweep: Sweep) -> None:
        with self.setup.launcher.compile_only():
            self.setup.error(backend := self._backend(sweep))
            for window in set(self.setup.windows):
                self.workload.bind(backend, self.steps, window)()

    def measure(self, sweep: Sweep) -> float:
        if self.setup.problem(backend := self._backend(sweep)):
            return math.inf
        return self.workload.seconds(backend, self.steps)

    def _backend(self, sweep: Sweep) -> TritonAttention:
        narrow, wide = (self.sweeps | {self.kind: sweep}).values()
        return self.setup.triton(replace(self.tuning, measured_sweeps=(narrow, wide)))
