"""Sizes the KV pool from the memory that is really free."""

import logging
from bisect import bisect_right
from pathlib import Path

import psutil
import torch

from redshard_kernels.types import PAGE_SIZE
from redshard_router.engine.plan import Admission, Scoring, StepPlan
from redshard_router.engine.tables import most_pages
from redshard_router.messages import Sampling
from redshard_router.settings import Settings, StartupError
from redshard_server.worker.graphs import MAX_GRAPH_TOKENS
from redshard_server.worker.shard import ShardWorker

log = logging.getLogger(__name__)

_GRAPH_BYTES = 256 << 20
"""For the graphs themselves, and for the vendor kernels that they bring in."""
_CPU_BYTES = 4 << 30
_STATE_SHARE = 0.4
"""The most of the cache's memory that goes to recurrent states."""
_PACKED_SHARE = 0.2
"""Likewise for packed weights. By the bytes read, it costs a server whose cache is full 5%."""


def gpu_room(worker: ShardWorker, settings: Settings, free_at_start: int, reserve: int) -> int:
    """Runs the largest step, and returns the bytes that are left of our share of the device."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    worker.forward(_largest_plan(worker))
    worker.sample(None).result()
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    in_graphs = activations * min(1, 2 * MAX_GRAPH_TOKENS / worker.step_tokens)
    free, total = torch.cuda.mem_get_info()  # torch still holds the step's activations
    share = settings.gpu_memory_utilization * total - (free_at_start - free)
    graphs = (in_graphs + _GRAPH_BYTES) * (1 + len(worker.helpers))
    return int(min(share, free - 0.02 * total) - graphs - reserve)


def spare_room(worker: ShardWorker, settings: Settings, room: int) -> int:
    """How much of the cache's room may go to packed weights."""
    needed = _pages(worker, worker.model.config.max_length)
    if settings.kv_cache_tokens:
        needed = _asked_pages(worker, settings.kv_cache_tokens)
    _, for_pages = _states(worker, room)
    return min(int(room * _PACKED_SHARE), for_pages - needed * worker.page_bytes)


def cpu_room(worker: ShardWorker, sharers: int = 1) -> int:
    """Pages cost nothing until they are written, but the prefix cache fills them all in time."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    longest = _pages(worker, worker.model.config.max_length) * worker.page_bytes
    return min(free // 2 // sharers, max(_CPU_BYTES // sharers, longest))


def fit_pool(worker: ShardWorker, settings: Settings, room: int) -> tuple[int, int, int]:
    """The number of pages and of recurrent states, and the longest sequence that then fits."""
    states, room = _states(worker, room)
    pages, length = max(0, room // worker.page_bytes), worker.model.config.max_length
    if settings.kv_cache_tokens:
        asked = _asked_pages(worker, settings.kv_cache_tokens)
        if asked > pages and worker.device.type == "cuda":
            fit = pages // len(worker.groups.windows) * PAGE_SIZE
            raise StartupError(f"--kv-cache-tokens is too large: {fit} tokens fit")
        pages = asked
    tokens = bisect_right(range(1, length + 1), pages, key=lambda n: _pages(worker, n))
    if not tokens:
        raise StartupError(
            "no memory is left for the KV cache; free the device, raise --gpu-memory-utilization, "
            "or lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
        )
    if tokens < length and settings.max_model_len:
        raise StartupError(f"--max-model-len is {length}, but the KV cache holds {tokens} tokens")
    if tokens < length:
        log.warning("The context is cut from %d tokens to the KV cache's %d", length, tokens)
    return pages, states * bool(worker.model.config.delta), tokens


def _states(worker: ShardWorker, room: int) -> tuple[int, int]:
    """How many recurrent states there are to be, and the room that they leave."""
    states, state_bytes = 2 * worker.max_rows, worker.states[0].nbytes
    if state_bytes:
        states = min(states, max(1, int(room * _STATE_SHARE) // state_bytes))
    return states, room - (states + 1) * state_bytes


def _asked_pages(worker: ShardWorker, tokens: int) -> int:
    return -(-tokens // PAGE_SIZE) * len(worker.groups.windows)


def _pages(worker: ShardWorker, length: int) -> int:
    return most_pages(worker.groups.kept, PAGE_SIZE, length)


def _largest_plan(worker: ShardWorker) -> StepPlan:
    """Every row at once, with every token scored. They all use page 0."""
    rows = list(range(worker.max_rows))
    each, extra = divmod(worker.step_tokens, len(rows))
    counts = [min(each + (row < extra), worker.model.config.max_length - 1) for row in rows]
    admissions = [Admission(row, bytes(4), 1, 0, [], Sampling()) for row in rows]
    plan = StepPlan(rows, [0] * len(rows), counts, [[]], [0] * len(rows), rows, admissions)
    plan.scorings = [Scoring(0, 0, [0] * worker.step_tokens, 1)] * worker.model.place.last
    return plan
