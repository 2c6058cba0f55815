"""Continuous batching: spend a token budget on the gap between known and computed tokens.

Chunked prefill, prefix hits and resuming after preemption all follow from that one rule.
"""

from collections import deque
from itertools import zip_longest

from redshard_router.engine import sharing
from redshard_router.engine.adapters import AdapterSlots
from redshard_router.engine.budget import prompt_share, step_budget
from redshard_router.engine.grammars import Grammars
from redshard_router.engine.layout import Step, lay_out
from redshard_router.engine.plan import Admission, Capacity, Masks, StepPlan, StepResult
from redshard_router.engine.roster import Roster
from redshard_router.engine.sequence import Sequence
from redshard_router.engine.speculation import Speculation
from redshard_router.engine.tables import Tables
from redshard_router.messages import Request


class Scheduler:
    def __init__(self, capacity: Capacity, grammars: Grammars, prefix_caching: bool = True) -> None:
        self.capacity = capacity
        self.grammars = grammars
        self.tables = Tables(capacity, prefix_caching)
        self.pool = self.tables.pool
        self.adapters = AdapterSlots(capacity.adapters)
        self.speculation = capacity.drafting and Speculation(capacity.drafting, self.tables)
        self.roster = Roster(capacity.rows, self.tables, self.adapters, grammars)
        self.waiting, self.running = self.roster.waiting, self.roster.running
        self._prompts: list[Sequence] = []  # those that had a chunk in the last step
        self._in_flight: deque[Step] = deque()

    def add(self, request: Request) -> None:
        self.roster.add(request)

    def abort(self, request_id: int) -> None:
        self.roster.abort(request_id)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to do until a step in flight is committed."""
        if (active := self._make_room()) is None:
            return None
        admissions: list[Admission] = []
        counts = {s: 1 for s in active if s.length - s.scheduled == 1}
        unfinished = [s for s in active if s not in counts] if len(counts) < len(active) else []
        if (stages := self.capacity.stages) > 1:  # so that each stage has a step of the same size
            confirmed = [s for s in counts if s.length == len(s.tokens)]
            counts = dict.fromkeys(confirmed[: -(-len(counts) // stages)], 1)
        decodes = len(counts)
        budget = step_budget(self.capacity, decodes, unfinished, self.waiting) - decodes
        cut_short = False
        while budget and (
            sequence := unfinished.pop()
            if unfinished
            else self._admit(admissions, budget if cut_short else None)
        ):
            wanted = min(budget, sequence.length - sequence.scheduled)
            share = min(wanted, prompt_share(self.capacity, sequence))
            counts[sequence] = count = self._grant(sequence, share)
            cut_short |= count < wanted
            budget -= count
            self._prompts.append(sequence)
        if cut_short and len(counts) == 1:  # nobody wanted the rest of the step
            ((sequence, count),) = counts.items()
            wanted = min(count + budget, sequence.length - sequence.scheduled)
            counts[sequence] = self._grant(sequence, wanted)
        return self._launch(counts, decodes, admissions) if counts else None

    def masks(self, drafts: list[list[int]], blank: Masks) -> Masks:
        """For the last plan's masked entries, whose earlier steps must have been committed."""
        pairs = zip_longest(self._in_flight[-1].sampled, drafts)
        return self.grammars.masks({s.guide: own or [] for s, own in pairs if s.guide}, blank)

    def commit(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        step, update, scores = self._in_flight.popleft(), self.roster.update, iter(result.scores)
        update.step, update.step_bytes = (step.kind, result.seconds), step.read_bytes
        for sequence, prompt_scores in zip(step.scored, result.prompt_scores, strict=True):
            if not sequence.finished:
                update.prompt_scores.append((sequence.request.id, prompt_scores))
        drawn = self.speculation.judge(step, result) if self.speculation else step.sampled
        update.drafted += sum(step.plan.drafts)
        update.accepted += sum(result.accepted)
        for sequence, token in zip(drawn, result.tokens, strict=True):
            score = None if sequence.request.logprobs is None else next(scores)
            if not sequence.finished:
                self.roster.append(sequence, token, score)
        for sequence in step.sampled if step.plan.masked else ():
            if sequence.guide and not sequence.finished:
                sequence.guide.settle()

    def _launch(
        self, counts: dict[Sequence, int], decodes: int, admissions: list[Admission]
    ) -> StepPlan:
        capacity, pool, speculation = self.capacity, self.pool, self.speculation
        shape = speculation.add_drafts(counts) if speculation and decodes == len(counts) else None
        shared = pool.shared * capacity.page_size >= sharing.MIN_SAVING
        self._in_flight.append(step := lay_out(capacity, counts, decodes, shared))
        step.shape, plan = shape, step.plan
        if step.kind == "decode":  # which reads each page that is held, once
            held = (pool.size - pool.available) * capacity.page_bytes
            step.read_bytes = capacity.weight_bytes + held
        plan.admissions = admissions
        plan.adapters = self.adapters.of_step(step.entries)
        plan.loads = self.adapters.take_loads(max(1, sum(plan.counts) / capacity.free_tokens))
        if self.tables.states:
            plan.copies = self.tables.states.take_copies()
        return plan

    def _make_room(self) -> list[Sequence] | None:
        """Gives pages to each sequence that has filled its last, and returns those with work.

        When pages run out the last sequence is preempted, so the first always progresses. So is
        one that has outgrown its rotary angles. That needs all its tokens confirmed: with a step
        in flight, this returns None instead.
        """
        page_size, tables = self.capacity.page_size, self.tables
        while self._prompts:
            if (sequence := self._prompts.pop()).row >= 0:
                tables.settle(sequence)
        while True:
            active = [
                s for s in self.running if s.length < s.limit and (not s.guide or s.guide.ready)
            ]
            full = [s for s in active if s.scheduled == len(s.pages) * page_size]
            for sequence in full:
                tables.settle(sequence)
            switching = active if self.capacity.rope_switch else []
            outgrown = next((s for s in switching if s.rope_shift != tables.rope_shift(s)), None)
            if not outgrown and len(full) * len(tables.windows) <= self.pool.available:
                break
            if self._in_flight:
                return None
            self.roster.preempt(outgrown or self.running[-1])
        for sequence in full:
            tables.extend(sequence, sequence.scheduled + 1)
        return active

    def _admit(self, admissions: list[Admission], longest: int | None) -> Sequence | None:
        """Starts the first waiting sequence, if there is a row and room for all its tokens.

        Beside an unfinished prompt it must fit the step, or it might repeat that prompt's work.
        """
        if not self.roster.free_rows or not (sequence := self.roster.first_ready()):
            return None
        hit = self.tables.find(sequence)
        cached = len(hit.tables[0]) * self.capacity.page_size
        if longest is not None and sequence.length - cached > longest:
            return None
        if not self.tables.fits(sequence, hit, len(self.running), self._prompts):
            return None
        self.roster.start(sequence, hit)
        admissions.append(sequence.admission())
        return sequence

    def _grant(self, sequence: Sequence, count: int) -> int:
        """As many of `count` tokens as there are pages for, which is at least one."""
        stop = self.tables.extend(sequence, sequence.scheduled + count)
        # A layer stores keys before it attends, so the next admission can use these at once.
        self.tables.publish(sequence, stop)
        return stop - sequence.scheduled
