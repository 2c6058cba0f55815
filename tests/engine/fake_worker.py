"""A worker whose cache holds tokens in place of keys, so that any wrong page changes the output."""

import random
import zlib
from array import array
from types import SimpleNamespace

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from redshard_router.engine.plan import NO_TOKEN, StepResult
from redshard_router.messages import Score

VOCAB = 7
POISON = 99


class Digits:
    """Token 0 is EOS, and each of the others is its own digit."""

    eos_token_id, bos_token_id, special_token_ids = 0, None, (0,)
    tokens = (b"<eos>", *(b"%d" % digit for digit in range(1, VOCAB)))

    def __call__(self, text):
        return [int(digit) for digit in (text.decode() if isinstance(text, bytes) else text)]


def vocabulary():
    return LLTokenizer(TokenizerWrapper(Digits()))


def next_token(context, allowed=range(VOCAB)):
    return NO_TOKEN if POISON in context else allowed[zlib.crc32(bytes(context)) % len(allowed)]


def score(context, token, top):
    return Score(-zlib.crc32(bytes([*context, token])), token, [0] * top, [0.0] * top)


def expected_scores(tokens, first, top):
    places = range(first, 0 if top is None else len(tokens))
    return [score(tokens[:at], tokens[at], top) for at in places]


PAIRS = "start: /([12][345])+/"


def in_pairs(made):
    return [3, 4, 5] if made % 2 else [0, 1, 2] if made else [1, 2]


def expected_output(request):
    tokens = list(request.prompt)
    for made in range(request.max_tokens):
        allowed = range(VOCAB)
        if request.grammar == PAIRS:
            allowed = in_pairs(made)
        elif made < request.min_tokens:
            allowed = [token for token in allowed if token not in request.stop_tokens]
        tokens.append(next_token(tokens, allowed))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class FakeWorker:
    def __init__(self, capacity):
        self.capacity = capacity
        self.slots, self.states = {}, {}
        self.tokens, self.tables, self.computed, self.state = {}, {}, {}, {}
        self.admissions = {}
        self.plans, self.luck = [], random.Random(0)

    def seconds(self, plan):
        return 0.001

    def slot(self, row, position, group):
        index, offset = divmod(position, self.capacity.page_size)
        return self.tables[row][group][index], offset

    def context(self, row, stop, start=0, group=0):
        stored = [self.slots[self.slot(row, position, group)] for position in range(start, stop)]
        assert all(own == group for own, _ in stored)
        return [token for _, token in stored]

    def forward(self, plan):
        self.plans.append(plan)
        assert 0 < min(plan.counts) <= sum(plan.counts) <= self.capacity.step_tokens
        assert len(set(plan.rows)) == len(plan.rows) <= self.capacity.rows
        for admission in plan.admissions:
            self.tokens[admission.row] = list(array("i", admission.tokens))
            self.tables[admission.row], self.state[admission.row] = (
                admission.tables,
                admission.state,
            )
            self.computed[admission.row] = admission.cached
            self.admissions[admission.row] = admission
        for source, target in plan.copies:
            self.states[target] = self.states[source]
        starts = [self.computed[row] for row in plan.rows]
        assert all(0 <= a - b <= plan.slack for a, b in zip(plan.starts, starts, strict=True))
        for row, drafts in zip(plan.rows, plan.drafts, strict=False):
            assert not drafts or len(self.tokens[row]) == self.computed[row] + 1
            for _ in range(drafts):
                right = max(0, next_token(self.tokens[row], self.likely(row)))
                self.tokens[row].append(right if self.luck.random() < 0.8 else 1)
        entries = list(zip(plan.rows, starts, plan.counts, strict=True))
        for group in range(len(self.capacity.windows)):
            self.run_group(entries, group, plan)
        for row, start, count in entries:
            self.computed[row] += count
            if self.capacity.states:
                assert 1 <= self.state[row] <= self.capacity.states
                assert not start or self.states[self.state[row]] == self.tokens[row][:start]
                self.states[self.state[row]] = self.tokens[row][: start + count]
        if self.capacity.stages > 1:
            for (row, start, _), recent in zip(entries, plan.recent, strict=True):
                assert recent == self.tokens[row][start + 1 - len(recent) : start + 1] != []
        for first, stop, length in plan.shared:
            assert length <= min(starts[first:stop])
            assert len({tuple(self.context(row, length)) for row in plan.rows[first:stop]}) == 1

    def run_group(self, entries, group, plan):
        """Stores every entry's tokens, and then reads all that each can see."""
        for (row, start, count), shift in zip(entries, plan.page_shifts, strict=True):
            for position in range(start, start + count):
                index, offset = divmod(position, self.capacity.page_size)
                if not offset:
                    assert index + shift >= 0
                    self.tables[row][group][index:] = [page := plan.pages[group][index + shift]]
                    assert 1 <= page <= self.capacity.pages
                self.slots[self.slot(row, position, group)] = group, self.tokens[row][position]
        window = self.capacity.windows[group]
        for row, start, count in entries if group else ():
            oldest, stop = max(0, start - window + 1) if window else 0, start + count
            assert self.context(row, stop, oldest, group) == self.tokens[row][oldest:stop]

    def likely(self, row):
        """Under a grammar, which is taken to be PAIRS, drafts mostly follow it."""
        plan, made = self.plans[-1], len(self.tokens[row]) - self.admissions[row].prompt_length
        return in_pairs(made) if plan.masked and plan.masked[plan.rows.index(row)] else range(VOCAB)

    def drafts(self):
        pairs = zip(self.plans[-1].rows, self.plans[-1].drafts, strict=True)
        return [self.tokens[row][len(self.tokens[row]) - drafts :] for row, drafts in pairs]

    def blank_masks(self):
        return np.zeros((self.capacity.step_tokens, 1), np.int32)

    def sample(self, masks):
        plan, result = self.plans[-1], StepResult([], self.seconds(self.plans[-1]))
        masks = [] if masks is None else masks[:, 0].tolist()
        for pick, row in enumerate(plan.rows[entry] for entry in plan.sampled):
            assert self.computed[row] == len(self.tokens[row])
            known = self.computed[row] - (plan.drafts[pick] if plan.drafts else 0)
            drafts, self.tokens[row] = self.tokens[row][known:], self.tokens[row][:known]
            own = [masks.pop(0) if plan.masked and plan.masked[pick] else -1 for _ in [0, *drafts]]
            for accepted, draft in enumerate([*drafts, None]):
                self.computed[row] = known + accepted
                context = self.context(row, self.computed[row])
                allowed = {token for token in range(VOCAB) if own[accepted] >> token & 1}
                if len(context) < self.admissions[row].banned_until:
                    allowed -= self.admissions[row].banned
                token = next_token(context, sorted(allowed))
                result.tokens.append(token)
                self.tokens[row].append(max(token, 0))
                if plan.tops and plan.tops[pick] >= 0:
                    result.scores.append(score(context, token, plan.tops[pick]))
                if token != draft:
                    break
            result.accepted += [accepted] * bool(plan.drafts)
        assert not masks
        for part in plan.scorings:
            assert 0 <= part.skip <= plan.counts[part.entry] - len(part.targets)
            row, first = plan.rows[part.entry], plan.starts[part.entry] + part.skip + 1
            targets = enumerate(part.targets, first)
            result.prompt_scores.append(
                [score(self.context(row, at), t, part.top) for at, t in targets]
            )
        return SimpleNamespace(result=lambda: result)
