"""Which requests wait and which run, what each holds, and what the API has yet to hear of them."""

import itertools
import time
from bisect import insort
from operator import attrgetter

from msgspec.structs import replace

from redshard_router.engine.adapters import AdapterSlots
from redshard_router.engine.grammars import Grammars
from redshard_router.engine.plan import NO_TOKEN
from redshard_router.engine.sequence import Sequence
from redshard_router.engine.tables import Hit, Tables
from redshard_router.messages import Finished, FinishReason, Request, Score, Started, Update

NOT_FINITE = "the model produced NaN or infinite logits; with float16, try --dtype bfloat16"
_PRECEDENCE = attrgetter("precedence")


class Roster:
    def __init__(
        self, rows: int, tables: Tables, adapters: AdapterSlots, grammars: Grammars
    ) -> None:
        self.tables, self.adapters, self.grammars = tables, adapters, grammars
        self.waiting: list[Sequence] = []  # both by priority, and then oldest first
        self.running: list[Sequence] = []
        self.free_rows = list(reversed(range(rows)))
        self.update = Update()
        self._arrivals = itertools.count()
        self._open: dict[int, Sequence] = {}

    def add(self, request: Request) -> None:
        grammar = request.grammar
        guide = None if grammar is None else self.grammars.start(grammar, request.output)
        sequence = self._open[request.id] = Sequence(request, next(self._arrivals), guide)
        insort(self.waiting, sequence, key=_PRECEDENCE)

    def abort(self, request_id: int) -> None:
        if (sequence := self._open.get(request_id)) is not None:
            self._finish(sequence, "abort")

    def first_ready(self) -> Sequence | None:
        """Passes over sequences whose grammar or adapter is busy, and fails those whose is bad."""
        while True:
            ready = filter(_has_its_grammar, self.waiting)
            if not (sequence := next(self.adapters.startable(ready, not self.running), None)):
                return None
            if sequence.guide and (fault := sequence.guide.compiled.exception()):
                self._refuse_grammar(sequence, str(fault))
            elif error := self.adapters.fault(sequence.request):
                self._finish(sequence, "error", error)
            else:
                return sequence

    def start(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_PRECEDENCE)
        sequence.row = self.free_rows.pop()
        self.tables.take(sequence, hit)
        self.adapters.hold(sequence.request)
        if not sequence.started:
            sequence.started = True
            started = Started(sequence.request.id, time.monotonic(), sequence.scheduled)
            self.update.started.append(started)

    def preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        insort(self.waiting, sequence, key=_PRECEDENCE)
        self.update.preemptions += 1

    def append(self, sequence: Sequence, token: int, score: Score | None) -> None:
        """Confirms a token that was drawn, which may end the sequence."""
        request, guide, update = sequence.request, sequence.guide, self.update
        if token == NO_TOKEN:
            self.tables.forget(sequence)
            return self._finish(sequence, "error", NOT_FINITE)
        if guide and (fault := guide.consume(token)):
            if guide.spoiled:
                return self._resume_alone(sequence)
            return self._refuse_grammar(sequence, fault)
        if len(sequence.tokens) % self.tables.size == 0:
            self.tables.publish(sequence, len(sequence.tokens))
        sequence.tokens.append(token)
        update.ids.append(request.id)
        update.tokens.append(token)
        if score:
            update.scores.append(score)
        if token in request.stop_tokens or (guide and guide.stopped):
            self._finish(sequence, "stop")
        elif len(sequence.tokens) == sequence.limit:
            self._finish(sequence, "length")

    def take_update(self) -> Update:
        update, self.update, pool = self.update, Update(), self.tables.pool
        update.running, update.waiting = len(self.running), len(self.waiting)
        update.kv_usage = 1 - pool.available / pool.size
        return update

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.free_rows.append(sequence.row)
        self.tables.release(sequence)
        self.adapters.release(sequence.request)
        sequence.row = -1

    def _resume_alone(self, old: Sequence) -> None:
        """From its confirmed tokens. It is a new sequence, since a step in flight may hold it."""
        self._release(old)
        old.finished, output = True, old.tokens[len(old.request.prompt) :].tolist()
        request = replace(old.request, output=output, prompt_logprobs=None)
        assert request.grammar is not None
        guide = self.grammars.start_alone(request.grammar, output)
        sequence = self._open[request.id] = Sequence(request, old.precedence[1], guide)
        sequence.started = True
        insort(self.waiting, sequence, key=_PRECEDENCE)

    def _refuse_grammar(self, sequence: Sequence, fault: str) -> None:
        cause = fault.partition("\n")[0]  # the rest repeats the grammar and the output
        self._finish(sequence, "error", f"it cannot be enforced: {cause}", by_grammar=True)

    def _finish(
        self,
        sequence: Sequence,
        reason: FinishReason,
        error: str | None = None,
        by_grammar: bool = False,
    ) -> None:
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)
        if sequence.guide and sequence.guide.mask:
            sequence.guide.mask.cancel()
        sequence.finished = True
        del self._open[sequence.request.id]
        self.update.finished.append(Finished(sequence.request.id, reason, error, by_grammar))


def _has_its_grammar(sequence: Sequence) -> bool:
    return not sequence.guide or (sequence.guide.compiled.done() and sequence.guide.ready)
