"""Guesses at each row's next tokens: from its own history, or by a smaller model."""

import logging

import numpy as np
import torch
from msgspec.structs import replace

from redshard_router.engine.plan import Drafting, StepPlan
from redshard_router.settings import MAX_DRAFTS, Settings, StartupError
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.transfer import to_device

log = logging.getLogger(__name__)

_DEPTHS = (1, 3, 7, MAX_DRAFTS)
"""With the token before them, these fill a step size."""
_TOKENS = 64
"""The most in a step whose depth is chosen."""


def start_drafting(
    worker: ShardWorker, settings: Settings, draft: ShardWorker | None
) -> Drafting | None:
    if settings.speculate == 0:
        return None
    if worker.model.config.delta:
        if settings.speculate or draft:
            raise StartupError("a recurrent state cannot be wound back, which speculation needs")
        return None
    depths = (settings.speculate,) if settings.speculate else _DEPTHS
    tokens = worker.pick_sizes[-1] if settings.speculate else min(worker.pick_sizes[-1], _TOKENS)
    worker.drafter = ModelDrafter(worker, draft) if draft else HistoryDrafter(worker)
    source = "the draft model" if draft else "each request's own tokens"
    log.info("Speculation: up to %d tokens, from %s", depths[-1], source)
    return Drafting(depths=depths, tokens=tokens, from_history=not draft)


class HistoryDrafter:
    def __init__(self, worker: ShardWorker) -> None:
        self._worker = worker
        self.workers: list[ShardWorker] = []

    def propose(self, plan: StepPlan) -> None:
        if plan.drafts:
            self.rehearse()

    def rehearse(self) -> None:
        worker, picks = self._worker, self._worker.picker.picks
        draft = worker.model.ops.draft_from_history
        worker.graphs.run("draft", lambda: draft(worker.rows, picks.rows, picks.drafts))


class ModelDrafter:
    """Decodes in the same rows, so with the same settings and noise, and then winds them back."""

    def __init__(self, worker: ShardWorker, draft: ShardWorker) -> None:
        if draft.model.config.delta or len(draft.groups.windows) > 1:
            raise StartupError("a draft model's layers must all attend, and to the same window")
        if worker.model.place.stages > 1:
            raise StartupError("a draft model cannot be used in a pipeline")
        self._draft, self._rows, self.workers = draft, worker.rows, [draft]
        draft.rows = draft.head.rows = worker.rows
        same_switch = worker.model.config.rope_switch == draft.model.config.rope_switch
        if worker.shifts and draft.shifts and same_switch:
            draft.shifts.by_row = worker.shifts.by_row

    def propose(self, plan: StepPlan) -> None:
        whole = StepPlan(
            plan.rows, plan.starts, plan.counts, plan.pages[:1], plan.page_shifts, [],
            shared=plan.shared, slack=plan.slack,
        )  # fmt: skip
        for step in range(max(plan.drafts, default=0)):
            own = [entry for entry, drafts in enumerate(plan.drafts) if drafts > step]
            self._run(
                replace(
                    whole,
                    rows=[plan.rows[entry] for entry in own],
                    starts=[plan.starts[entry] + step for entry in own],
                    counts=[1] * len(own),
                    page_shifts=[plan.page_shifts[entry] for entry in own],
                    sampled=list(range(len(own))),
                    shared=[],
                )
            )
        if plan.drafts:
            self._rewind(plan.rows, plan.drafts)
            self._uncount(plan)
        self._run(whole)  # which stores the keys of prompts, and of the last draft
        self._rewind(plan.rows, plan.counts)

    def rehearse(self) -> None:
        pass

    def _run(self, plan: StepPlan) -> None:
        self._draft.forward(plan)
        self._draft.sample(None)

    def _rewind(self, rows: list[int], counts: list[int]) -> None:
        where, steps = to_device(np.array([rows, counts], np.int32), self._draft.device)
        self._rows.computed[:, 0].index_add_(0, where, steps, alpha=-1)

    def _uncount(self, plan: StepPlan) -> None:
        """Takes the drafts out of the counts that penalties read."""
        rows, pairs = self._rows, zip(plan.rows, plan.drafts, strict=True)
        places = np.array([(row, 1 + step) for row, drafts in pairs for step in range(drafts)])
        row, step = to_device(places, self._draft.device).T
        counts = row * rows.stride + rows.index(rows.seen, 0)
        counts += rows.tokens[row, rows.computed[row, 0] + step]
        rows.matrix.view(-1).index_add_(0, counts, torch.full_like(counts, -2, dtype=torch.int32))
