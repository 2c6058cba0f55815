"""Chooses how many tokens to draft, from how often drafts were right and what steps have cost."""

from collections.abc import Hashable

from redshard_router.engine.layout import Step
from redshard_router.engine.plan import Drafting, StepResult
from redshard_router.engine.sequence import TOKEN_BYTES, Sequence
from redshard_router.engine.tables import Tables

MATCH = 3
"""History is worth copying only where this many last tokens have occurred before."""
SEARCHED = 32768
STALE = 512
"""Steps after which a cost is measured afresh."""
_MARGIN = 1.03
_LEAST_CHANCE = 0.15


class Speculation:
    def __init__(self, drafting: Drafting, tables: Tables) -> None:
        self.drafting, self.tables = drafting, tables
        self._costs: dict[Hashable, tuple[float, int]] = {}
        self._steps = 0

    def add_drafts(self, counts: dict[Sequence, int]) -> Hashable:
        """To a step that only decodes. Returns its `Step.shape`."""
        rows, drafting = len(counts), self.drafting
        if not (depths := [d for d in drafting.depths if rows * (d + 1) <= drafting.tokens]):
            return None
        prior = 0.5 if drafting.from_history else 0.75
        chances = {s: _chance(s, prior) for s in counts if self._can_draft(s)}
        depth, shape = depths[0], None
        if len(drafting.depths) > 1:
            chances = {s: chance for s, chance in chances.items() if chance > _LEAST_CHANCE}
            depth, shape = self._fastest(rows, list(chances.values()), depths)
        for sequence in chances if depth else ():
            self.tables.settle(sequence)  # it may never stand at the end of a page
            stop = min(sequence.length + depth, sequence.limit - 1)
            counts[sequence] = self.tables.extend(sequence, stop) - sequence.scheduled
        return shape

    def judge(self, step: Step, result: StepResult) -> list[Sequence]:
        """Takes back the rejected drafts, and returns the owner of each token that was drawn."""
        if step.shape:
            self._steps += 1
            known = self._cost(step.shape) or result.seconds
            known += (min(result.seconds, 1.5 * known) - known) / 4
            self._costs[step.shape] = known, self._steps
        drawn = []
        outcomes = zip(step.sampled, step.plan.drafts, result.accepted, strict=False)
        for sequence, drafts, right in outcomes:
            drawn += [sequence] * (1 + right)
            sequence.slack -= drafts
            sequence.length -= drafts - right
            sequence.scheduled -= drafts - right
            if drafts:
                sequence.right = 0.8 * sequence.right + right
                sequence.tried = 0.8 * sequence.tried + right + (right < drafts)
        return drawn or step.sampled

    def _fastest(self, rows: int, chances: list[float], depths: list[int]) -> tuple[int, Hashable]:
        best: tuple[int, Hashable] = 0, rows.bit_length()
        if not chances or not (plain := self._cost(best[1])):
            return best
        speed = rows / plain * _MARGIN
        for depth in depths:
            shape = rows.bit_length(), (rows + depth * len(chances)).bit_length(), depth
            tokens = rows + sum(c * (1 - c**depth) / (1 - c) for c in chances)
            # An unknown cost is guessed low, so that it comes to be measured.
            cost = self._cost(shape) or plain * (1 + 0.02 * depth)
            if tokens / cost > speed:
                best, speed = (depth, shape), tokens / cost
        return best

    def _cost(self, shape: Hashable) -> float:
        seconds, step = self._costs.get(shape, (0.0, 0))
        return seconds if self._steps - step < STALE else 0.0

    def _can_draft(self, sequence: Sequence) -> bool:
        if sequence.guide and not sequence.guide.quick:
            return False
        if not self.drafting.from_history:
            return True
        history = sequence.tokens[-SEARCHED:].tobytes()
        return history.rfind(history[-MATCH * TOKEN_BYTES :], 0, -TOKEN_BYTES) >= 0


def _chance(sequence: Sequence, prior: float) -> float:
    """That its next draft is right. Each call fades the record, so none is given up for good.

    A draft model's `prior` is high, since at even odds it would never be worth a try.
    """
    sequence.right, sequence.tried = 0.98 * sequence.right, 0.98 * sequence.tried
    return (sequence.right + prior) / (sequence.tried + 1)
