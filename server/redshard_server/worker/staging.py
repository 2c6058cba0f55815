"""Carries a step's tables to the device in one copy, and its tokens and timing back."""

import time
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.attention.base import Ints
from redshard_router.engine.plan import StepPlan, StepResult
from redshard_router.settings import MAX_DRAFTS
from redshard_server.worker.scores import SCORE_WORDS, read_scores

_ALIGN = 4  # words: Triton compiles another kernel for a pointer that is not 16-byte aligned
_FLIGHTS = 4
UNDRAWN = -2
"""Stands after a wrong draft, where no token is drawn."""


class _HostEvent:
    """On the CPU, work has ended when its call returns."""

    time = 0.0

    def record(self, stream: object) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.time - self.time) * 1e3


class Flight:
    """The host's buffers for one step. They are pinned, so that no copy waits."""

    def __init__(self, tables: Tensor, drawn: Tensor, scores: Tensor) -> None:
        gpu = tables.is_cuda
        self._tables, self._drawn, self._scores = buffers = tables, drawn, scores
        self._up, self._down, self._scores_down = (
            torch.empty_like(buffer, device="cpu", pin_memory=gpu) for buffer in buffers
        )
        self._up_words, self._down_words = self._up.numpy(), self._down.numpy()
        self._score_words = self._scores_down.numpy()
        event: Any = partial(torch.cuda.Event, enable_timing=True) if gpu else _HostEvent
        self._start, self._end = event(), event()
        self._stream = torch.cuda.current_stream() if gpu else None

    def send(self, tables: list[Ints]) -> None:
        self._end.synchronize()  # the step that last used these buffers
        *starts, end = _offsets(tables)
        for start, table in zip(starts, tables, strict=True):
            self._up_words[start : start + table.size] = table.ravel()
        self._start.record(self._stream)
        self._tables[:end].copy_(self._up[:end], non_blocking=True)

    def fetch(self, plan: StepPlan, prompt_scores: list[Tensor]) -> None:
        self._plan = plan
        self._prompt_scores = [scores.to("cpu", non_blocking=True) for scores in prompt_scores]
        self._lines = lines = 1 + max(plan.drafts, default=0)
        self._down.copy_(self._drawn, non_blocking=True)
        if plan.tops:
            self._scores_down[:lines].copy_(self._scores[:lines], non_blocking=True)
        self._end.record(self._stream)

    def result(self) -> StepResult:
        self._end.synchronize()
        plan, seconds = self._plan, self._start.elapsed_time(self._end) / 1e3
        drawn, words = self._down_words[: self._lines, : len(plan.sampled)], self._score_words
        result, tops = StepResult(drawn[0].tolist(), seconds), plan.tops
        if plan.drafts:
            picks, lines = np.nonzero(drawn.T != UNDRAWN)
            result.tokens = drawn[lines, picks].tolist()
            result.accepted = (np.bincount(picks) - 1).tolist()
            if tops:
                result.scores = read_scores(words[lines, picks], [tops[pick] for pick in picks])
        elif tops:
            result.scores = read_scores(words[0], tops)
        for scoring, own in zip(plan.scorings, self._prompt_scores, strict=True):
            result.prompt_scores.append(read_scores(own.numpy(), [scoring.top] * len(own)))
        return result


class Staging:
    """Tables of equal shapes land at equal addresses, which is what a captured graph needs."""

    def __init__(self, words: int, rows: int, device: torch.device) -> None:
        self._tables = torch.zeros(words, dtype=torch.int32, device=device)
        self.drawn = self._tables.new_zeros(1 + MAX_DRAFTS, -(-rows // _ALIGN) * _ALIGN)
        """A line for each row's first token, one for its second, and so on."""
        self.scores = self._tables.new_zeros(*self.drawn.shape, SCORE_WORDS)
        flights = [Flight(self._tables, self.drawn, self.scores) for _ in range(_FLIGHTS)]
        self._flights = cycle(flights)

    def send(self, tables: list[Ints]) -> Flight:
        flight = next(self._flights)
        flight.send(tables)
        return flight

    def views(self, tables: list[Ints]) -> list[Tensor]:
        """Where `send` puts these tables."""
        return [
            self._tables[start : start + table.size].view(table.shape)
            for start, table in zip(_offsets(tables), tables, strict=False)
        ]


def _offsets(tables: list[Ints]) -> list[int]:
    return list(accumulate((-(-table.size // _ALIGN) * _ALIGN for table in tables), initial=0))
