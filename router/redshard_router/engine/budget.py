"""How many tokens a step takes, and how many of them one prompt may have."""

from redshard_router.engine.plan import Capacity
from redshard_router.engine.sequence import Sequence

SPREAD = 4
"""While others decode, waiting prompt tokens are spread over about this many steps."""
DEEP = 2
"""Past this many full steps' tokens, a prompt leaves part of each step to others."""


def step_budget(
    capacity: Capacity, decodes: int, unfinished: list[Sequence], waiting: list[Sequence]
) -> int:
    """Decoding leaves the arithmetic units idle, so prompt tokens that ride along cost little.
    Spreading a prompt over a few steps therefore raises throughput, and evens out streams.
    With nothing to decode, prompts are spread over a pipeline's stages."""
    most, unit = capacity.step_tokens, capacity.free_tokens
    if (spread := SPREAD if decodes else capacity.stages) == 1:
        return most
    backlog = sum(s.length - s.scheduled for s in unfinished)
    for sequence in waiting:
        if backlog >= most * spread:
            break
        backlog += sequence.length
    return min(most, -(-(decodes + -(-backlog // spread)) // unit) * unit)


def prompt_share(capacity: Capacity, sequence: Sequence) -> int:
    """A token costs more the deeper it lies, so a long prompt gets ever smaller chunks."""
    most, unit = capacity.step_tokens, capacity.free_tokens
    return max(unit, most * DEEP * most // max(1, sequence.scheduled) // unit * unit)
