"""Guesses at each row's next tokens: from its own history, or by a smaller model."""

import logging
from itertools import chain

import numpy as np
import torch

from redshard_kernels.attention.base import Ints
from redshard_kernels.types import PAGE_SIZE
from redshard_router.engine.plan import Drafting, StepPlan
from redshard_router.settings import MAX_DRAFTS, Settings, StartupError
from redshard_server.worker.picker import DRAFTING_TOKENS
from redshard_server.worker.shard import ShardWorker
from redshard_server.worker.transfer import to_device

log = logging.getLogger(__name__)

_DEPTHS = (1, 3, 7, MAX_DRAFTS)
"""With the token before them, these fill a step size."""
_LAG = PAGE_SIZE - 1
"""The most tokens of a row that a draft model has yet to see."""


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
    tokens = worker.pick_sizes[-1]
    if not settings.speculate:
        tokens = min(tokens, DRAFTING_TOKENS)
    if worker.model.place.first:  # a pipeline hands its drafts on
        worker.drafter = ModelDrafter(worker, draft) if draft else HistoryDrafter(worker)
    source = "the draft model" if draft else "each request's own tokens"
    log.info("Speculation: up to %d tokens, from %s", depths[-1], source)
    return Drafting(depths=depths, tokens=tokens, from_history=not draft, lag=_LAG if draft else 0)


class HistoryDrafter:
    def __init__(self, worker: ShardWorker) -> None:
        self._worker = worker
        self.workers: list[ShardWorker] = []

    def allocate_cache(self, pages: int) -> None:
        pass

    def propose(self, plan: StepPlan) -> None:
        if plan.drafts:
            self.rehearse()

    def rehearse(self) -> None:
        worker, picks = self._worker, self._worker.picker.picks
        draft = worker.model.ops.draft_from_history
        worker.graphs.run("draft", lambda: draft(worker.rows, picks.rows, picks.drafts))


class ModelDrafter:
    """Decodes in the same rows, so with the same settings and noise, and then winds them back.

    It sits out of steps that only decode, and catches up in one pass. A key that it never comes to
    store, as at a reply's end, only makes later guesses poorer.
    """

    def __init__(self, worker: ShardWorker, draft: ShardWorker) -> None:
        if draft.model.config.delta or len(draft.groups.windows) > 1:
            raise StartupError("a draft model's layers must all attend, and to the same window")
        self._draft, self._rows, self.workers = draft, worker.rows, [draft]
        self._lags = np.zeros(worker.max_rows, np.int32)
        draft.rows = draft.head.rows = worker.rows
        same_switch = worker.model.config.rope_switch == draft.model.config.rope_switch
        if worker.shifts and draft.shifts and same_switch:
            draft.shifts.by_row = worker.shifts.by_row

    def allocate_cache(self, pages: int) -> None:
        self._draft.allocate_cache(pages)
        for part in chain(*self._draft.caches):
            if part is not None:
                part.zero_()  # or a key that was never stored might be NaN

    def propose(self, plan: StepPlan) -> None:
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        self._lags[[admission.row for admission in plan.admissions]] = 0
        if counts.max() == 1 and self._lags[rows].max() < _LAG:
            self._lags[rows] += 1
            return
        drafts = np.array(plan.drafts or [0] * len(rows), np.int32)
        spare = (self._draft.step_tokens - sum(plan.counts)) // len(rows)
        self._rewind(rows, back := self._lags[rows].clip(max=spare))
        entries = np.array([rows, starts - back, back + counts - drafts, plan.page_shifts, drafts])
        self._run(plan, entries)
        for step in range(1, drafts.max()):
            entries[1], entries[2] = starts + step, 1
            self._run(plan, entries[:, drafts > step])
        self._lags[rows] = unseen = drafts.clip(max=1)  # the last draft
        self._rewind(rows, counts - unseen)
        if plan.drafts:
            self._uncount(plan)

    def rehearse(self) -> None:
        pass

    def _run(self, plan: StepPlan, entries: Ints) -> None:
        rows, starts, counts, shifts, drafts = entries.tolist()
        sampled = [entry for entry, count in enumerate(drafts) if count]
        own = StepPlan(rows, starts, counts, plan.pages[:1], shifts, sampled, slack=plan.slack)
        self._draft.forward(own)
        self._draft.sample(None)

    def _rewind(self, rows: Ints, counts: Ints) -> None:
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
