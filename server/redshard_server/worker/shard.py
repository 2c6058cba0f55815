"""The shard worker: turns a plan into a few tables, one forward pass and one round of sampling."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice, product
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.attention.base import Attend, Attention, Ints, Layout, Prepared
from redshard_kernels.delta.types import Recurrence
from redshard_kernels.paging import empty_caches
from redshard_kernels.rows import Rows
from redshard_kernels.types import PAGE_SIZE, Inputs, LayerCache
from redshard_router.engine.plan import Masks, PendingStep, StepPlan
from redshard_server.models.base import ForwardBatch, LayerStep, Model
from redshard_server.worker.adapters import adapters_of
from redshard_server.worker.admissions import admit
from redshard_server.worker.graphs import Graphs, padded_sizes
from redshard_server.worker.groups import Groups
from redshard_server.worker.head import Head
from redshard_server.worker.picker import DRAFTING_TOKENS, PICK_TABLES, Picker
from redshard_server.worker.rope_shifts import RopeShifts
from redshard_server.worker.staging import Flight, Staging


class Drafter(Protocol):
    """Guesses tokens on the device. It may read the worker's rows, and its last `hidden`."""

    @property
    def workers(self) -> list["ShardWorker"]:
        """Those of its own, which need loading and warming up."""

    def allocate_cache(self, pages: int) -> None: ...

    def propose(self, plan: StepPlan) -> None:
        """Precedes every forward pass, and writes `plan.drafts` after each row's last token."""

    def rehearse(self) -> None: ...


class ShardWorker:
    def __init__(
        self, model: Model, attention: Attention, max_rows: int, step_tokens: int, vocab: int
    ) -> None:
        """Only the first `vocab` tokens are ever sampled."""
        self.model, self.attention = model, attention
        self.max_rows, self.step_tokens = max_rows, step_tokens
        self.device = device = model.device
        self.groups = Groups(model.config.windows, model.windows)
        self._windows, groups = sorted(set(model.windows)), len(self.groups.windows)
        self.rows = Rows(max_rows, model.config.max_length, model.config.vocab, device, groups)
        self.head = Head(model, self.rows, vocab)
        self.adapters = adapters_of(model)
        self.shifts = (
            RopeShifts(max_rows, step_tokens, device) if model.config.rope_switch else None
        )
        self.graphs = Graphs()
        self.token_sizes = padded_sizes(step_tokens, device)
        self.pick_sizes = padded_sizes(max(max_rows, min(DRAFTING_TOKENS, step_tokens)), device)
        words = 128 * (step_tokens + max_rows + 1024)
        self._staging = Staging(words, self.pick_sizes[-1], -(-vocab // 32), device)
        self._inputs = self.rows.matrix.new_zeros(2 + groups, -(-step_tokens // 16) * 16)
        self.hidden = torch.zeros(step_tokens, model.config.hidden, device=device).to(model.dtype)
        self.picker = Picker(self.head, self._staging, self.graphs, self.pick_sizes, self.hidden)
        self.drafter: Drafter | None = None
        self.allocate_cache(0)

    @property
    def page_bytes(self) -> int:
        own = sum(half[0].nbytes for cache in self.caches for half in cache if half is not None)
        return own + sum(worker.page_bytes for worker in self.helpers)

    @property
    def helpers(self) -> list["ShardWorker"]:
        return self.drafter.workers if self.drafter else []

    def allocate_cache(self, pages: int, states: int = 0) -> None:
        self.states = torch.empty(states + 1, self.model.state_floats, device=self.device)
        heads, int8 = self.model.heads, self.model.config.int8_cache
        self.caches = empty_caches(self.groups.depth, pages + 1, heads, self.hidden, int8)
        if self.drafter:
            self.drafter.allocate_cache(pages)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        tokens = self.token_sizes[bisect_left(self.token_sizes, sum(plan.counts))]
        columns = np.array([plan.rows, plan.starts, plan.counts, plan.page_shifts], np.int32)
        layout = Layout(columns[0], columns[1], columns[2], tokens, plan.shared, slack=plan.slack)
        entries, pages = self._blank_tables(tokens)
        entries[: len(plan.rows)] = columns.T
        entries[: len(plan.rows), 1], entries[-1, 1] = layout.firsts[:-1], layout.firsts[-1]
        if plan.pages[0]:
            pages[:, : len(plan.pages[0])] = plan.pages

        if plan.admissions:
            admit(self.rows, plan.admissions, history=self.drafter is not None)
        if self.shifts:
            self.shifts.send(plan)
        for source, target in plan.copies:
            self.states[target] = self.states[source]
        prepared = [
            self.attention.prepare(replace(layout, window=window) if window else layout)
            for window in self._windows
        ]
        tiles = []
        if self.adapters:
            for load in plan.loads:
                self.adapters.load(load)
            if plan.adapters:
                tiles = [self.adapters.table(plan.adapters, plan.counts, tokens)]
        own = [*self.picker.tables(plan, layout), entries, pages]
        self._step = plan, layout, self._forward(tokens, own, prepared, tiles, plan)

    def drafts(self) -> list[list[int]]:
        plan, _, flight = self._step
        return flight.drafts(plan)

    def blank_masks(self) -> Masks:
        return self._step[2].masks.words

    @torch.inference_mode()
    def sample(self, masks: Masks | None, gather: bool = True) -> PendingStep:
        """`gather` is one of `Head.routes`."""
        plan, layout, flight = self._step
        if masks is not None:
            flight.send_masks(masks)
        if plan.sampled:
            self.picker.run(plan, gather)
        prompt_scores = []
        for part in plan.scorings:
            hidden = self.hidden[layout.firsts[part.entry] + part.skip :]
            scores = self.head.score_prompt(hidden, part.targets, part.top, self.max_rows)
            prompt_scores.append(scores)
        flight.fetch(plan, prompt_scores)
        return flight

    @torch.inference_mode()
    def rehearse(self, token_counts: Iterable[int], pick_counts: Iterable[int]) -> dict[int, float]:
        """Launches steps of these sizes that change no row, to compile, capture or time them.

        Returns the seconds that each size's forward pass took.
        """
        seconds = {}
        for tokens in token_counts:
            blanks = [self.attention.blanks(tokens, window) for window in self._windows]
            mixes = zip(*blanks, strict=True) if blanks else [()]  # a stage may have no attention
            tilings = [[self.adapters.table([], [], tokens)], []] if self.adapters else [[]]
            for prepared, tiles in product(mixes, tilings):
                own = self.picker.blank() + self._blank_tables(tokens)
                flight = self._forward(tokens, own, prepared, tiles)
                flight.fetch(StepPlan([], [], [], [], [], []), [])
                self._synchronize()  # a capture runs on a stream of its own
                seconds[tokens] = flight.result().seconds
        self.picker.rehearse(pick_counts)
        if self.drafter:
            self.drafter.rehearse()
        self._synchronize()
        return seconds

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _blank_tables(self, tokens: int) -> list[Ints]:
        """The entries, and their pages. A draft model's steps come with the whole plan's."""
        pages = tokens // PAGE_SIZE + 4 * self.max_rows
        shapes = (min(tokens, self.max_rows) + 1, 4), (len(self.groups.windows), pages)
        return [np.zeros(shape, np.int32) for shape in shapes]

    def _forward(
        self,
        tokens: int,
        own: list[Ints],
        prepared: Sequence[Prepared],
        tiles: list[Ints],
        plan: StepPlan | None = None,
    ) -> Flight:
        """`tiles` holds the adapters' table, if the step has any."""
        varying = [table for part in prepared for table in part.tables] + tiles
        tables = own + varying
        flight = self._staging.send(tables)
        if self.drafter and plan:
            self.drafter.propose(plan)
            if plan.drafts and plan.masked:
                self.picker.read_drafts()
                flight.fetch_drafts(plan)

        def forward() -> None:
            views, adapters = self._staging.views(tables), self.adapters
            batch = self._gather(tokens, views[PICK_TABLES:], prepared)
            with adapters.adapting(views[-1]) if adapters and tiles else nullcontext():
                self.model.forward(batch, self.hidden[:tokens])

        self.graphs.run((tokens, *(table.shape for table in varying)), forward)
        return flight

    def _gather(
        self, count: int, tables: list[Tensor], prepared: Sequence[Prepared]
    ) -> ForwardBatch:
        (entries, pages), rest = tables[:2], iter(tables[2:])
        inputs = self._inputs[:, :count]
        tokens, positions, slots = inputs[0], inputs[1], inputs[2:]
        self.model.ops.gather_inputs(self.rows, entries, pages, Inputs(tokens, positions, slots))
        attends: dict[int, Attend] = {}
        for window, part in zip(self._windows, prepared, strict=True):
            own = list(islice(rest, len(part.tables)))
            for group, own_window in enumerate(self.groups.windows):
                if own_window == window:
                    attends[group] = part.bind(own, positions, self.rows.pages[:, group])
        shifted = self.shifts.apply(positions) if self.shifts else positions
        layers = [
            _layer(Inputs(tokens, shifted, slots[group]), self.caches[place], attends[group])
            for group, place in self.groups.places
        ]
        recurrence = Recurrence(entries, positions, self.rows.state, self.states)
        return ForwardBatch(tokens, positions, layers, recurrence, used=entries[-1, 1])


def _layer(inputs: Inputs, cache: LayerCache, attend: Attend) -> LayerStep:
    return LayerStep(inputs, cache, lambda queries, softmax: attend(queries, cache, softmax))
