"""The second half of a step: draws each row's token, or checks its drafts and draws one more.

A draft is right if it is the token that the sampler draws at its place. The sampler's noise depends
on the seed and the position alone, so drafts change no reply, whether greedy or sampled.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.attention.base import Ints, Layout
from redshard_router.engine.plan import Drafting, StepPlan
from redshard_server.worker.graphs import Graphs
from redshard_server.worker.head import Head
from redshard_server.worker.staging import UNDRAWN, Staging

PICK_TABLES = 4
"""Each pick's row, the index of its last known token, its `StepPlan.tops`, and its drafts."""


class Picker:
    def __init__(
        self,
        head: Head,
        staging: Staging,
        graphs: Graphs,
        sizes: Sequence[int],
        hidden: Tensor,
        tokens: Tensor,
    ) -> None:
        """`hidden` and `tokens` are where each forward pass leaves its outputs and inputs."""
        self.head, self.staging, self.graphs, self.sizes = head, staging, graphs, sizes
        self.hidden, self.tokens = hidden, tokens
        self.drafting: Drafting | None = None
        self._blank = np.array([[-1], [0], [-1], [0]], np.int32).repeat(sizes[-1], axis=1)
        # These tables are sent first, so they have the same addresses in every step.
        self.views = staging.views(list(self._blank))

    def blank(self) -> list[Ints]:
        return list(self._blank.copy())

    def tables(self, plan: StepPlan, layout: Layout) -> list[Ints]:
        picks, lasts, tops, drafts = tables = self.blank()
        sampled = np.array(plan.sampled, np.intp)
        picks[: len(sampled)] = layout.rows[sampled]
        lasts[: len(sampled)] = layout.firsts[1:][sampled] - 1
        if plan.tops:
            tops[: len(sampled)] = plan.tops
        if plan.drafts:
            drafts[: len(sampled)] = plan.drafts
            lasts -= drafts
        return tables

    def run(self, plan: StepPlan, gather: bool) -> None:
        depth = 0
        if plan.drafts and self.drafting:
            depth = self.drafting.depths[bisect_left(self.drafting.depths, max(plan.drafts))]
        self._run(self.sizes[bisect_left(self.sizes, len(plan.sampled))], depth, gather)

    def rehearse(self, counts: Iterable[int]) -> None:
        self.staging.send(self.blank())
        depths, tokens = (self.drafting.depths, self.drafting.tokens) if self.drafting else ((), 0)
        for count, gather in product(counts, self.head.routes):
            self._run(count, 0, gather)
            fewest = 1 + max((size for size in self.sizes if size < count), default=0)
            for depth in depths:
                if fewest * (depth + 1) <= tokens:
                    self._run(count, depth, gather)

    def _run(self, count: int, depth: int, gather: bool) -> None:
        if not self.head.model.place.last:
            return

        def pick() -> None:
            picks, lasts, tops, drafts = (table[:count] for table in self.views)
            drawn, scores = self.staging.drawn[:, :count], self.staging.scores[:, :count]
            if not depth:
                logits = self.head.logits(self.hidden.index_select(0, lasts), gather)
                self.head.draw(logits, picks, tops, drawn[0], scores[0], gather)
                return
            steps = torch.arange(depth + 1, device=picks.device)[:, None]
            at = lasts + steps.minimum(drafts)
            logits = self.head.logits(self.hidden.index_select(0, at.flatten()), gather)
            guesses = self.tokens[at[1:]].masked_fill_(steps[1:] > drafts, UNDRAWN - 1)
            computed, rows = self.head.rows.computed[:, 0], picks.clamp(min=0)
            computed.index_add_(0, rows, drafts, alpha=-1)
            drawn.fill_(UNDRAWN)
            for step, own in enumerate(logits.split(count)):
                self.head.draw(own, picks, tops, drawn[step], scores[step], gather)
                if step < depth:
                    wrong = drawn[step] != guesses[step]
                    picks, tops = picks.masked_fill(wrong, -1), tops.masked_fill(wrong, -1)
                    computed.index_add_(0, rows, (~wrong).int())

        self.graphs.run((count, depth, gather), pick)
