"""Captured GPU graphs, and the sizes that steps are padded to so that they can use one."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

MAX_GRAPH_TOKENS = 2048
"""A larger step takes the device longer to run than it takes the host to launch."""


def padded_sizes(most: int, device: torch.device) -> list[int]:
    if device.type != "cuda":  # oneDNN compiles and keeps a kernel for each size of product
        return [*range(min(32, most)), *range(32, most, 16), most]
    ladder = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 1024, 64)]
    ladder += range(1024, most, 128)
    return [*(size for size in ladder if size < most), most]


def worthwhile_sizes(sizes: Sequence[int], seconds: Mapping[int, float]) -> list[int]:
    """Leaves out each size that a larger one clearly beats: the vendor's products have cliffs."""
    return [
        size
        for size in sizes
        if not any(
            other > size and took < 0.98 * seconds.get(size, 0) for other, took in seconds.items()
        )
    ]


class Graphs:
    """The graphs share one memory pool, so a function must leave its results in fixed buffers."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool: torch.cuda._POOL_HANDLE | None = None
        self.replays = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """Replays the graph for `key`, or calls `function` if there is none."""
        if (graph := self._graphs.get(key)) is not None:
            graph.replay()
            self.replays += 1
            return
        function()  # before a capture too: libraries set themselves up on first use
        if self._pool is not None:
            graph = self._graphs[key] = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)
            function()
            graph.capture_end()
            graph.replay()  # the first replay uploads the graph, and is slow

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Inside, `run` captures each new key. Give it work that is safe to repeat."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                yield
        finally:
            self._pool = None
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # or torch would keep that stream's memory for it alone
