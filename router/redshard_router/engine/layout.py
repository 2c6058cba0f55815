"""Writes down the tokens that the scheduler has chosen as a plan, and advances their sequences."""

from collections.abc import Hashable
from dataclasses import dataclass

from redshard_router.engine.plan import Capacity, StepPlan
from redshard_router.engine.sequence import Sequence
from redshard_router.engine.sharing import order_by_prefix
from redshard_router.messages import StepKind

MAX_SHARING_CHUNK = 256
"""A longer chunk is bound by arithmetic, and gains nothing from reading a prefix with others."""


@dataclass(slots=True)
class Step:
    """A plan, and whose its entries and results are."""

    plan: StepPlan
    kind: StepKind
    entries: list[Sequence]
    sampled: list[Sequence]
    scored: list[Sequence]
    read_bytes: int = 0
    shape: Hashable = None
    """Steps of one shape cost about the same. None if it could have no drafts."""


def lay_out(capacity: Capacity, counts: dict[Sequence, int], decodes: int, sharing: bool) -> Step:
    """`sharing` says that some sequences may begin with the same pages."""
    entries, shared = list(counts), list[tuple[int, int, int]]()
    if sharing:
        short = [s for s in counts if counts[s] <= MAX_SHARING_CHUNK]
        entries, shared = order_by_prefix(short, capacity.page_size)
        entries += [s for s in counts if counts[s] > MAX_SHARING_CHUNK]
    rows, starts = [s.row for s in entries], [s.scheduled for s in entries]
    pages: list[list[int]] = [[] for _ in capacity.windows]
    plan = StepPlan(rows, starts, [counts[s] for s in entries], pages, [], [], shared=shared)
    kind: StepKind = "decode" if decodes == len(counts) else "mixed" if decodes else "prefill"
    step = Step(plan, kind, entries, [], [])
    _advance(step, capacity.page_size, capacity.drafting.lag if capacity.drafting else 0)

    if kind == "decode" and sum(plan.counts) > decodes:
        plan.drafts = [count - 1 for count in plan.counts]
    if any(masked := [s.guide is not None for s in step.sampled]):
        plan.masked = masked
    tops = [s.request.logprobs for s in step.sampled]
    if tops.count(None) < len(tops):
        plan.tops = [-1 if top is None else top for top in tops]
    if capacity.stages > 1:
        back = capacity.drafting.depths[-1] if capacity.drafting else 0
        pairs = zip(entries, starts, strict=True)
        plan.recent = [s.tokens[max(0, at - back) : at + 1].tolist() for s, at in pairs]
    return step


def _advance(step: Step, page_size: int, lag: int) -> None:
    plan, begun = step.plan, 0
    for entry, sequence in enumerate(step.entries):
        start, count, slack = sequence.scheduled, plan.counts[entry], sequence.slack
        if sequence.unscored and (scoring := sequence.take_scoring(entry, count)):
            plan.scorings.append(scoring)
            step.scored.append(sequence)
        sequence.scheduled = stop = start + count
        first = max(0, -((slack + lag - start) // page_size))
        plan.page_shifts.append(begun - first)
        if first * page_size < stop:
            for pages, table in zip(plan.pages, sequence.tables, strict=True):
                pages += table[first : -(-stop // page_size)]
            begun = len(plan.pages[0])
        if slack:
            plan.slack = max(plan.slack, slack)
        if stop >= sequence.length:
            sequence.slack += stop - sequence.length
            sequence.length = stop + 1
            plan.sampled.append(entry)
            step.sampled.append(sequence)
