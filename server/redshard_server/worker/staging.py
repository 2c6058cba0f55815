"""Carries a step's tables to the device in one copy, and its tokens and timing back."""

import time
from functools import partial
from itertools import accumulate, cycle, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.attention.base import Ints
from redshard_kernels.rows import UNDRAWN
from redshard_router.engine.plan import Masks, StepPlan, StepResult
from redshard_server.worker.scores import SCORE_WORDS, read_scores

_ALIGN = 4  # words: Triton compiles another kernel for a pointer that is not 16-byte aligned
_FLIGHTS = 4


class _HostEvent:
    """On the CPU, work has ended when its call returns."""

    time = 0.0

    def record(self, stream: object) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.time - self.time) * 1e3


class _Mirror:
    """The host's copy of a buffer on the device. It is pinned, so that no copy waits."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._host = torch.zeros_like(buffer, device="cpu", pin_memory=buffer.is_cuda)
        self.words = self._host.numpy()

    def send(self, length: int) -> None:
        self._buffer[:length].copy_(self._host[:length], non_blocking=True)

    def fetch(self, length: int) -> None:
        self._host[:length].copy_(self._buffer[:length], non_blocking=True)


class Flight:
    """The host's side of one step."""

    def __init__(self, tables: Tensor, masks: Tensor, drawn: Tensor, scores: Tensor) -> None:
        gpu, buffers = tables.is_cuda, (tables, masks, drawn, scores)
        self._tables, self.masks, self._drawn, self._scores = map(_Mirror, buffers)
        event: Any = partial(torch.cuda.Event, enable_timing=True) if gpu else _HostEvent
        self._start, self._drafted, self._end = event(), event(), event()
        self._stream = torch.cuda.current_stream() if gpu else None

    def send(self, tables: list[Ints]) -> None:
        self._end.synchronize()  # the step that last used these buffers
        *starts, end = _offsets(tables)
        for start, table in zip(starts, tables, strict=True):
            self._tables.words[start : start + table.size] = table.ravel()
        self._start.record(self._stream)
        self._tables.send(end)

    def fetch_drafts(self, plan: StepPlan) -> None:
        self._drawn.fetch(sum(plan.counts))
        self._drafted.record(self._stream)

    def drafts(self, plan: StepPlan) -> list[list[int]]:
        self._drafted.synchronize()
        spans = pairwise(accumulate(plan.counts, initial=0))
        return [self._drawn.words[first + 1 : stop].tolist() for first, stop in spans]

    def send_masks(self, masks: Masks) -> None:
        """NumPy copies nothing if they were made in place."""
        width = min(masks.shape[1], self.masks.words.shape[1])
        self.masks.words[: len(masks), :width] = masks[:, :width]
        self.masks.send(len(masks))

    def fetch(self, plan: StepPlan, prompt_scores: list[Tensor]) -> None:
        self._plan, self._picks = plan, len(plan.sampled) + sum(plan.drafts)
        self._prompt_scores = [scores.to("cpu", non_blocking=True) for scores in prompt_scores]
        self._drawn.fetch(self._picks)
        if plan.tops:
            self._scores.fetch(self._picks)
        self._end.record(self._stream)

    def result(self) -> StepResult:
        self._end.synchronize()
        plan, seconds = self._plan, self._start.elapsed_time(self._end) / 1e3
        drawn, words = self._drawn.words[: self._picks], self._scores.words[: self._picks]
        tops, accepted = plan.tops, []
        if plan.drafts:
            kept = drawn != UNDRAWN
            counts = np.bincount(np.arange(len(plan.counts)).repeat(plan.counts)[kept])
            drawn, words, accepted = drawn[kept], words[kept], (counts - 1).tolist()
            tops = tops and np.repeat(tops, counts).tolist()
        scores = read_scores(words, tops) if tops else []
        prompt_scores = [
            read_scores(own.numpy(), [scoring.top] * len(own))
            for scoring, own in zip(plan.scorings, self._prompt_scores, strict=True)
        ]
        return StepResult(drawn.tolist(), seconds, scores, prompt_scores, accepted)


class Staging:
    """Tables of equal shapes land at equal addresses, which is what a captured graph needs."""

    def __init__(self, words: int, picks: int, mask_words: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.tables, self.masks = zeros(words), zeros(picks, mask_words)
        self.drawn, self.scores = zeros(picks), zeros(picks, SCORE_WORDS)
        buffers = self.tables, self.masks, self.drawn, self.scores
        self._flights = cycle([Flight(*buffers) for _ in range(_FLIGHTS)])

    def send(self, tables: list[Ints]) -> Flight:
        flight = next(self._flights)
        flight.send(tables)
        return flight

    def views(self, tables: list[Ints]) -> list[Tensor]:
        """Where `send` puts these tables."""
        return [
            self.tables[start : start + table.size].view(table.shape)
            for start, table in zip(_offsets(tables), tables, strict=False)
        ]


def _offsets(tables: list[Ints]) -> list[int]:
    return list(accumulate((-(-table.size // _ALIGN) * _ALIGN for table in tables), initial=0))
