"""Runs every small step size on the real cache, so that no request waits for a compiler."""

import logging

from redshard_server.worker.graphs import MAX_GRAPH_TOKENS, worthwhile_sizes
from redshard_server.worker.shard import ShardWorker

log = logging.getLogger(__name__)

_RETRIALS = 2
_ALWAYS_KEPT = 64
"""Step sizes up to this are never timed, so that light load rounds alike after every start."""


def warm_up(worker: ShardWorker, capture: bool) -> None:
    for helper in worker.helpers:
        warm_up(helper, capture)
    tokens = [size for size in reversed(worker.token_sizes) if size <= MAX_GRAPH_TOKENS]
    if not (capture and worker.model.capturable):
        worker.rehearse(tokens, worker.pick_sizes)
        return
    with worker.graphs.capturing():  # largest first, so that the rest fit in its memory
        worker.rehearse(tokens, reversed(worker.pick_sizes))
    seconds = worker.rehearse([size for size in tokens if size > _ALWAYS_KEPT], [])
    # Anything else on the device or the host can spoil one timing, and the size would stay lost.
    # Ranks must run the same steps, but they lose a size only if all of them do.
    for _ in range(_RETRIALS if worker.model.place.ranks == 1 else 0):
        losers = seconds.keys() - worthwhile_sizes(worker.token_sizes, seconds)
        for size, took in worker.rehearse(sorted(losers), []).items():
            seconds[size] = min(seconds[size], took)
    worker.token_sizes = worthwhile_sizes(worker.token_sizes, seconds)
    log.info("Captured %d graphs", len(worker.graphs))
