"""Times work as a step runs it: from a graph, on data that is not in the GPU's caches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

_FLUSH_BYTES = 384 << 20
"""More than MI300X's last cache, which is the largest."""
_ROUNDS = 5


class Timer(Protocol):
    def __call__(self, work: Callable[[], object], graph: bool = True) -> float: ...


@contextmanager
def gpu_timer(device: torch.device) -> Iterator[Timer]:
    """Inside, work runs on a stream that can be captured."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield _GpuTimer(device)
    torch.cuda.synchronize()


class _GpuTimer:
    def __init__(self, device: torch.device) -> None:
        self._filler = torch.zeros(_FLUSH_BYTES // 4, device=device)
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], object], graph: bool = True) -> float:
        """The best of several rounds, as whatever else the GPU does can only add time."""
        work()
        run = self._capture(work).replay if graph else work
        rounds = []
        for _ in range(_ROUNDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._filler.sum()  # this also keeps the GPU busy while the host launches
            start.record()
            run()
            end.record()
            rounds.append((start, end))
        torch.cuda.synchronize()
        return min(float(start.elapsed_time(end)) for start, end in rounds) / 1e3

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Each graph takes over the memory of the one before."""
        graph = torch.cuda.CUDAGraph()
        pool = self._last.pool() if self._last else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._last = graph
        return graph
