"""The contract between the scheduler and a worker. Plans and results hold no tensors."""

from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from redshard_router.messages import Sampling, Score
from redshard_router.peft import Module

Masks = NDArray[np.int32]
"""A bit for each token id: 1 allows it. A masked entry has a line, and one after each draft."""

NO_TOKEN = -1
"""Sampled for a row whose logits are not finite."""


class Drafting(Struct, frozen=True, kw_only=True):
    """The guesses that a worker can make at a row's next tokens, and check in one pass."""

    depths: tuple[int, ...]
    """A step has one of these as the most drafts for a row. Of several, the scheduler chooses."""
    tokens: int
    """The most in such a step, if every row has that many."""
    from_history: bool
    """The guesses copy what followed the row's last tokens before."""
    lag: int = 0
    """A drafter may go back this many tokens, so `StepPlan.pages` has their pages too."""


class Capacity(Struct, frozen=True, kw_only=True):
    """What a worker can hold. The scheduler stays within it."""

    rows: int
    step_tokens: int
    free_tokens: int
    """How many tokens a step can take before arithmetic costs more than reading the weights."""
    pages: int
    """Numbered from 1. Page 0 is the worker's, and takes the writes of padding."""
    page_size: int
    windows: tuple[int, ...] = (0,)
    """A sequence has a page table for each group of layers. A group with a window needs only the
    pages of that many last tokens. The first has none."""
    states: int = 0
    """Slots for recurrent state, numbered from 1, if the model has any."""
    rope_switch: int = 0
    """Under long RoPE, a sequence longer than this has other angles for all of its tokens."""
    adapters: int = 0
    """Slots for LoRA adapters."""
    weight_bytes: int = 0
    """Of the weights that every step reads."""
    page_bytes: int = 0
    stages: int = 1
    """Of a pipeline. Past one, a step's tokens reach later steps only through the scheduler."""
    drafting: Drafting | None = None


class Admission(Struct):
    """Gives a row to a new or resumed request, replacing whatever the row held."""

    row: int
    tokens: bytes
    """Native int32: the prompt, then any output from before a preemption."""
    prompt_length: int
    cached: int
    tables: list[list[int]]
    """Each group's pages for the cached tokens. A page that is not needed is 0."""
    sampling: Sampling
    state: int = 0
    rope_shift: int = 0
    """Added to its positions to find their angles: 0 or `Capacity.rope_switch`."""
    banned_until: int = 0
    banned: frozenset[int] = frozenset()
    """These are not drawn at a position before `banned_until`."""


class Scoring(Struct):
    """Asks for the scores of prompt tokens."""

    entry: int
    skip: int
    """How many of the entry's tokens come before the one that predicts the first target."""
    targets: list[int]
    top: int


class Load(Struct):
    """Some modules of an adapter, for its slot. The first of its loads empties the slot."""

    slot: int
    first: bool
    modules: dict[str, Module]


class StepPlan(Struct):
    """One forward pass. Entry `i` computes `counts[i]` tokens of `rows[i]`, from `starts[i]`."""

    rows: list[int]
    starts: list[int]
    counts: list[int]
    pages: list[list[int]]
    """For each group, the pages that the step may begin to fill, entry by entry."""
    page_shifts: list[int]
    """For each entry, what takes such a page's index in its table to its index in that list."""
    sampled: list[int]
    """The entries that reach the end of their known tokens, and so draw a new one."""
    admissions: list[Admission] = []
    shared: list[tuple[int, int, int]] = []
    """Entries `first` up to `stop` begin with the same `length` cached tokens. A run comes
    before the runs nested in it."""
    tops: list[int] = []
    """For each sampled entry, how many of the likeliest tokens its score lists, or -1 for no
    score. Empty if none is scored."""
    scorings: list[Scoring] = []
    masked: list[bool] = []
    """For each sampled entry, whether it is drawn under a mask. Empty if none is."""
    copies: list[tuple[int, int]] = []
    """From one slot of recurrent state to another, in this order and before the pass."""
    recent: list[list[int]] = []
    """Each entry's tokens up to its first, for a pipeline, whose early stages see none drawn."""
    adapters: list[int] = []
    """Each entry's adapter slot, or -1 for none. Empty if none has one."""
    loads: list[Load] = []
    """These precede the pass."""
    drafts: list[int] = []
    """How many of each entry's tokens the worker is to guess. If any, all entries are sampled."""
    slack: int = 0
    """A start may be too high by this much: it counts the drafts of a step still in flight."""


class StepResult(Struct):
    tokens: list[int]
    """For each of the plan's sampled entries: the drafts that were right, and one more."""
    seconds: float
    scores: list[Score] = []
    """One for each of those whose number in `StepPlan.tops` is not -1."""
    prompt_scores: list[list[Score]] = []
    """One list for each scoring."""
    accepted: list[int] = []
    """For each of `StepPlan.drafts`, how many were right."""


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Waits for the device."""


class Worker(Protocol):
    """Runs plans in the order given. That order is what makes it safe to reuse a row or a page
    while a step that touches it is still in flight."""

    def forward(self, plan: StepPlan) -> None:
        """Queues a step's forward pass on the device, and does not wait for it."""

    def drafts(self) -> list[list[int]]:
        """Each entry's, if that step has both drafts and masks. It does not wait for the pass."""

    def blank_masks(self) -> Masks:
        """Room for that step's, from which they reach the device with no further copy."""

    def sample(self, masks: Masks | None) -> PendingStep:
        """Queues the rest of that step."""
