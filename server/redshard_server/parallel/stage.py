"""A worker as one rank of many: it passes the residual stream on, and gathers only if it must."""

from collections import deque

import numpy as np
import torch.distributed as dist
from msgspec.structs import replace

from redshard_router.engine.plan import Masks, PendingStep, StepPlan
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.transfer import to_device


class Stage:
    def __init__(
        self, worker: ShardWorker, before: dist.ProcessGroup | None, after: dist.ProcessGroup | None
    ) -> None:
        """Each group pairs this rank with its like in the neighbouring stage."""
        self.worker, self.place = worker, worker.model.place
        self._before, self._after = before, after
        self._sends: deque[dist.Work] = deque()
        self._filters = [False] * worker.max_rows
        self._gather = True

    def forward(self, plan: StepPlan) -> None:
        hidden = self.worker.hidden[: sum(plan.counts)]
        if self._before:  # a broadcast between two, as gloo cannot send from a GPU
            dist.broadcast(hidden, group=self._before, group_src=0)
        if self.place.last:
            self._gather = self._needs_whole_rows(plan) or False not in self.worker.head.routes
            self.worker.forward(plan)
            return
        self._catch_up(plan)
        self.worker.forward(replace(plan, tops=[], scorings=[]))
        # A copy, so that the next step can start while the next stage is still busy.
        send = dist.broadcast(hidden.clone(), group=self._after, group_src=0, async_op=True)
        self._sends.append(send)
        if len(self._sends) > self.place.stages:
            self._sends.popleft().wait()  # its step has been collected, so this only frees it

    def sample(self, masks: Masks | None) -> PendingStep:
        """Only the last stage's result has tokens."""
        return self.worker.sample(masks if self.place.last else None, self._gather)

    def _needs_whole_rows(self, plan: StepPlan) -> bool:
        for admission in plan.admissions:
            how = admission.sampling
            cuts = how.top_k > 1 or how.top_p < 1 or how.min_p > 0
            self._filters[admission.row] = cuts and how.temperature > 0
        return bool(plan.tops) or any(self._filters[plan.rows[entry]] for entry in plan.sampled)

    def _catch_up(self, plan: StepPlan) -> None:
        """Writes what the last stage has drawn, and winds back the drafts that it rejected."""
        rows, writes = self.worker.rows, list[tuple[int, int]]()
        for row, start, tokens in zip(plan.rows, plan.starts, plan.recent, strict=True):
            writes += enumerate(tokens, rows.index(rows.tokens, row) + start + 1 - len(tokens))
            writes.append((rows.index(rows.computed, row), start))
        where, what = to_device(np.array(writes), self.worker.device).T
        rows.matrix.view(-1).scatter_(0, where, what.int())
