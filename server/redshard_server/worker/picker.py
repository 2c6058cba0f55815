"""The second half of a step: draws each row's token, or checks its drafts and draws one more.

A draft is right if it is the token that the sampler draws at its place. The sampler's noise depends
on the seed and the position alone, so drafts change no reply, whether greedy or sampled.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from torch import Tensor

from redshard_kernels.attention.base import Ints, Layout
from redshard_kernels.rows import Picks
from redshard_router.engine.plan import StepPlan
from redshard_server.worker.graphs import Graphs
from redshard_server.worker.head import Head
from redshard_server.worker.staging import Staging

_BLANK = {"rows": -1, "drafts": 0, "places": 0, "masked": -1, "tokens": 0, "tops": -1}
"""The tables of `Picks`, and then each pick's index in the step and its `StepPlan.tops`."""
PICK_TABLES = len(_BLANK)
DRAFTING_TOKENS = 64
"""The most in a step whose depth is chosen. Each is a pick, however few rows there are."""


class Picker:
    def __init__(
        self, head: Head, staging: Staging, graphs: Graphs, sizes: Sequence[int], hidden: Tensor
    ) -> None:
        """`hidden` is where each forward pass leaves its outputs."""
        self.head, self.staging, self.graphs, self.sizes = head, staging, graphs, sizes
        self.hidden = hidden
        self._blank = np.array([*_BLANK.values()], np.int32)[:, None].repeat(sizes[-1], axis=1)
        # These tables are sent first, so they have the same addresses in every step.
        self._views = staging.views(self.blank())
        self.picks = Picks._make([*self._views[:4], staging.masks])

    def blank(self) -> list[Ints]:
        return list(self._blank.copy())

    def tables(self, plan: StepPlan, layout: Layout) -> list[Ints]:
        rows, drafts, places, masked, tokens, tops = tables = self.blank()
        if plan.drafts:  # then every token of the step is picked
            sampled = entries = np.arange(len(plan.rows)).repeat(plan.counts)
            tokens[: len(entries)] = own = np.arange(len(entries))
            places[own] = own - layout.firsts[entries]
            drafts[layout.firsts[:-1]] = plan.drafts
        else:
            sampled, entries = np.arange(len(plan.sampled)), np.array(plan.sampled, np.intp)
            tokens[: len(entries)] = layout.firsts[1:][entries] - 1
        rows[: len(entries)] = layout.rows[entries]
        if plan.tops:
            tops[: len(entries)] = np.array(plan.tops)[sampled]
        if plan.masked:
            guided = np.array(plan.masked)[sampled].nonzero()[0]
            masked[guided] = range(len(guided))
        return tables

    def read_drafts(self) -> None:
        """Before the pass, leaves each pick's last token in `Staging.drawn`."""
        state, (rows, _, places, *_) = self.head.rows, self.picks

        def read() -> None:
            self.staging.drawn.copy_(state.tokens[rows, state.computed[rows, 0] + places])

        self.graphs.run("read drafts", read)

    def run(self, plan: StepPlan, gather: bool) -> None:
        self._run(self.sizes[bisect_left(self.sizes, len(plan.sampled) + sum(plan.drafts))], gather)

    def rehearse(self, counts: Iterable[int]) -> None:
        self.staging.send(self.blank())
        self.read_drafts()
        for count, gather in product(counts, self.head.routes):
            self._run(count, gather)

    def _run(self, count: int, gather: bool) -> None:
        def pick() -> None:
            *tables, tokens, tops = (table[:count] for table in self._views)
            picks = Picks._make([*tables, self.staging.masks])
            drawn, scores = self.staging.drawn[:count], self.staging.scores[:count]
            logits = self.head.logits(self.hidden.index_select(0, tokens), gather)
            self.head.draw(logits, picks, tops, drawn, scores, gather)

        if self.head.model.place.last:
            self.graphs.run(("pick", count, gather), pick)
