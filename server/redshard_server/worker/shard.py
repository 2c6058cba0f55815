"""The shard worker: turns a plan into a few tables, one forward pass and one round of sampling."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from redshard_kernels.attention.base import Attention, Ints, Layout, Prepared
from redshard_kernels.rows import Rows
from redshard_kernels.types import PAGE_SIZE, Inputs, LayerCache
from redshard_router.engine.plan import Masks, PendingStep, StepPlan
from redshard_server.models.base import ForwardBatch, LayerStep, Model
from redshard_server.worker.admissions import admit
from redshard_server.worker.graphs import Graphs, padded_sizes
from redshard_server.worker.head import Head
from redshard_server.worker.staging import Flight, Staging
from redshard_server.worker.transfer import to_device


class ShardWorker:
    def __init__(
        self, model: Model, attention: Attention, max_rows: int, step_tokens: int, vocab: int
    ) -> None:
        """Only the first `vocab` tokens are ever sampled."""
        self.model, self.attention = model, attention
        self.max_rows, self.step_tokens = max_rows, step_tokens
        self.device = device = model.device
        self.rows = Rows(max_rows, model.config.max_length, model.config.vocab, device)
        self.head = Head(model, self.rows, vocab)
        self.graphs = Graphs()
        self.token_sizes: Sequence[int]
        self.token_sizes, self.pick_sizes = (
            padded_sizes(most) if device.type == "cuda" else _cpu_sizes(most)
            for most in (step_tokens, max_rows)
        )
        self._staging = Staging(64 * (step_tokens + max_rows + 1024), max_rows, device)
        self._inputs = [self.rows.matrix.new_zeros(step_tokens) for _ in range(3)]
        self.hidden = torch.zeros(step_tokens, model.config.hidden, device=device).to(model.dtype)
        self.allocate_cache(0)

    @property
    def page_bytes(self) -> int:
        return sum(half[0].nbytes for cache in self.caches for half in cache)

    def allocate_cache(self, pages: int) -> None:
        _, kv_heads, size = self.model.heads
        shape = (len(self.model.windows), 2, pages + 1, kv_heads, PAGE_SIZE, size)
        self.caches = [LayerCache(*layer) for layer in self.hidden.new_empty(shape)]

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        tokens = self.token_sizes[bisect_left(self.token_sizes, sum(plan.counts))]
        columns = np.array([plan.rows, plan.starts, plan.counts, plan.last_pages], np.int32)
        layout = Layout(columns[0], columns[1], columns[2], tokens, plan.shared)
        picks, lasts, tops, entries = tables = self._blank_tables(tokens)
        used, sampled = len(plan.rows), np.array(plan.sampled, np.intp)
        entries[:used] = columns.T
        entries[:used, 1], entries[-1, 1] = layout.firsts[:-1], layout.firsts[-1]
        picks[: len(sampled)] = layout.rows[sampled]
        lasts[: len(sampled)] = layout.firsts[sampled + 1] - 1
        tops[: len(plan.tops)] = plan.tops

        if plan.admissions:
            admit(self.rows, plan.admissions)
        self._step = plan, layout, self._forward(tokens, tables, self.attention.prepare(layout))

    @torch.inference_mode()
    def sample(self, masks: Masks | None) -> PendingStep:
        plan, layout, flight = self._step
        if masks is not None:
            words = min(masks.shape[1], self.rows.mask.shape[1])
            masked = to_device(np.array(plan.masked), self.device)
            self.rows.mask[masked, :words] = to_device(masks, self.device)[:, :words]
        if plan.sampled:
            self._sample(self.pick_sizes[bisect_left(self.pick_sizes, len(plan.sampled))])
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
            for prepared in self.attention.blanks(tokens):
                flight = self._forward(tokens, self._blank_tables(tokens), prepared)
                flight.fetch(StepPlan([], [], [], [], []), [])
                self._synchronize()  # a capture runs on a stream of its own
                seconds[tokens] = flight.result().seconds
        self._staging.send(self._blank_tables(1))
        for count in pick_counts:
            self._sample(count)
        self._synchronize()
        return seconds

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _blank_tables(self, tokens: int) -> list[Ints]:
        """Each pick's row, last token's index and `StepPlan.tops`, and then the step's entries."""
        picks, lasts, tops = np.full((3, self.max_rows), -1, np.int32)
        lasts[:] = 0
        return [picks, lasts, tops, np.zeros((min(tokens, self.max_rows) + 1, 4), np.int32)]

    def _forward(self, tokens: int, own: list[Ints], prepared: Prepared) -> Flight:
        tables = own + prepared.tables

        def forward() -> None:
            entries, *attention_tables = self._staging.views(tables)[3:]
            inputs = Inputs(*(column[:tokens] for column in self._inputs))
            self.model.ops.gather_inputs(self.rows, entries, inputs)
            attend = prepared.bind(attention_tables, inputs.positions, self.rows.pages)
            layers = [
                LayerStep(inputs, cache, lambda q, _, c=cache, w=window: attend(q, c, w))  # type: ignore[misc]
                for cache, window in zip(self.caches, self.model.windows, strict=True)
            ]
            batch = ForwardBatch(inputs.tokens, inputs.positions, layers)
            self.model.forward(batch, self.hidden[:tokens])

        flight = self._staging.send(tables)
        self.graphs.run((tokens, *(table.shape for table in prepared.tables)), forward)
        return flight

    def _sample(self, count: int) -> None:
        def sample() -> None:
            # These tables are sent first, so they have the same addresses in every step.
            tables = self._staging.views(self._blank_tables(1)[:3])
            picks, lasts, tops = (table[:count] for table in tables)
            drawn, scores = self._staging.drawn[:count], self._staging.scores[:count]
            self.head.draw(self.hidden.index_select(0, lasts), picks, tops, drawn, scores)

        self.graphs.run(count, sample)


def _cpu_sizes(most: int) -> list[int]:
    """oneDNN compiles and keeps a kernel for each size of product that it meets."""
    return [*range(min(32, most)), *range(32, most, 16), most]
