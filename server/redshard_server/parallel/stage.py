"""A worker as one rank of many: it hands on hidden states and drafts, and gathers if it must."""

from collections import deque

import numpy as np
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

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
        hidden, state = self.worker.hidden[: sum(plan.counts)], self.worker.rows.matrix.view(-1)
        drafts = self._draft_places(plan) if plan.drafts and self.place.stages > 1 else None
        if self._before:  # a broadcast between two, as gloo cannot send from a GPU
            dist.broadcast(hidden, group=self._before, group_src=0)
            if drafts is not None:
                dist.broadcast(tokens := state[drafts], group=self._before, group_src=0)
                state[drafts] = tokens
        if self.place.last:
            self._gather = self._needs_whole_rows(plan) or False not in self.worker.head.routes
            self.worker.forward(plan)
            return
        self._catch_up(plan)
        self.worker.forward(replace(plan, tops=[], scorings=[]))
        self._send(hidden.clone())  # so that the next step can start while the next stage is busy
        if drafts is not None:
            self._send(state[drafts])

    def sample(self, masks: Masks | None) -> PendingStep:
        """Only the last stage's result has tokens."""
        return self.worker.sample(masks if self.place.last else None, self._gather)

    def _send(self, tensor: Tensor) -> None:
        self._sends.append(dist.broadcast(tensor, group=self._after, group_src=0, async_op=True))
        if len(self._sends) > 2 * self.place.stages:
            self._sends.popleft().wait()  # its step has been collected, so this only frees it

    def _draft_places(self, plan: StepPlan) -> Tensor:
        """In the flattened rows."""
        rows, entries = self.worker.rows, zip(plan.rows, plan.starts, plan.drafts, strict=True)
        places = [
            rows.index(rows.tokens, row) + start + 1 + place
            for row, start, drafts in entries
            for place in range(drafts)
        ]
        return to_device(np.array(places), self.worker.device)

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
