from array import array
from itertools import cycle, pairwise

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from redshard_kernels.rows import UNDRAWN, Picks, Rows
from redshard_kernels.twin_sampling import Part
from redshard_kernels.twins import TorchOps
from redshard_router.engine.plan import Admission
from redshard_router.messages import Sampling
from redshard_server.worker.admissions import admit
from tests.kernels.common import DEVICE, ON_GPU, triton_ops

PROMPT, OUTPUT = [1, 2, 2, 3], [3, 4, 4, 4]
SETTINGS = [
    {},
    {"repetition_penalty": 1.7, "presence_penalty": 0.6, "frequency_penalty": 0.4},
    {"temperature": 0.7},
    {"temperature": 1.3, "top_k": 7},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.02, "frequency_penalty": -0.3},
    {"temperature": 1.0, "top_k": 3000, "top_p": 0.05},
    {"temperature": 1e-4, "top_p": 1e-30},
    {"temperature": 1.0, "top_k": 2**31, "min_p": 1.0},
    {"temperature": 1e-5, "repetition_penalty": 1e-300, "top_k": 2},
    {"logit_bias": {0: -100, 17: 9.5}},
    {"temperature": 0.9, "top_k": 5, "logit_bias": {1: 2, 40: 4}, "repetition_penalty": 2},
]


def admitted(samplings, vocab, banned=None):
    rows = Rows(len(samplings), 16, vocab + 3, DEVICE)
    rows.seen.fill_(5)  # left by the row's last request
    rows.bias.fill_(2**30)
    tokens = array("i", PROMPT + OUTPUT).tobytes()
    mask = {"banned_until": len(PROMPT + OUTPUT) + 1, "banned": frozenset(banned)} if banned else {}
    admissions = [
        Admission(row, tokens, len(PROMPT), 8, [[1]], s, **mask) for row, s in enumerate(samplings)
    ]
    admit(rows, admissions)
    return rows


def draw(ops, logits, samplings, picks=None, banned=None, part=None, vocab=None):
    rows = admitted(samplings, vocab or logits.shape[1], banned)
    picks = torch.tensor(picks or range(len(samplings)), dtype=torch.int32, device=DEVICE)
    out = torch.full_like(picks, -7)
    ops.sample(logits.to(DEVICE), rows, Picks.plain(picks), out, part)
    return out.tolist(), rows.matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("vocab", "spread"), [(50, 1), (9001, 0.5), (9001, 4)])
def test_the_kernel_draws_what_the_twin_draws(vocab, spread, dtype):
    torch.manual_seed(vocab)
    vocab *= 14 if ON_GPU else 1
    repeated = SETTINGS * (16 if ON_GPU else 1)
    samplings = [Sampling(seed=2**64 - 1 - 977**3 * i, **s) for i, s in enumerate(repeated)]
    logits = torch.randn(len(samplings) + 1, vocab) * spread
    logits[:, :6] += spread * 3  # so that the penalties matter
    if dtype == torch.float16:
        logits = (logits * 8).round() / 8  # many ties
    picks = [*reversed(range(len(samplings))), -1]
    ours, theirs = (
        draw(ops, logits.to(dtype), samplings, picks) for ops in (triton_ops(), TorchOps())
    )
    assert ours[0] == theirs[0] and ours[0][-1] == -7
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("make_ops", [triton_ops, TorchOps])
def test_drafts_are_judged_as_by_one_draw_after_another(make_ops):
    """Row n has n % 4 right drafts of three. Every other row has a mask for each place."""
    torch.manual_seed(0)
    count, vocab, known = 8, 2100, len(PROMPT + OUTPUT)
    logits = torch.randn(count, 4, vocab, device=DEVICE)
    logits[:, :, 8:10] += 3.5  # so that the drafts' own penalties matter
    masks = torch.randint(-(2**31), 2**31, (count * 4, 66), device=DEVICE).int() | 768
    lines = torch.arange(count * 4, dtype=torch.int32, device=DEVICE)
    masked = lines.where(lines // 4 % 2 == 0, -1)
    ways = [*SETTINGS[1:7], {"frequency_penalty": 2}, {"repetition_penalty": 3}]
    samplings = [Sampling(seed=seed, **way) for seed, way in enumerate(ways)]

    plain, own = admitted(samplings, vocab), admitted(samplings, vocab)
    expected = torch.full_like(lines, UNDRAWN).view(count, 4)
    for place in range(4):
        picks = Picks.plain(lines[:count].where(lines[:count] % 4 >= place, -1))
        picks = picks._replace(masked=masked[place::4], masks=masks)
        plain.computed[picks.rows >= 0] = known + place
        TorchOps().sample(logits[:, place], plain, picks, expected[:, place])

    wrong = lines[:3] >= lines[:count, None] % 4
    own.tokens[:, known : known + 3] = (expected[:, :3] + wrong) % vocab
    own.computed += 3
    picks = Picks(lines // 4, (lines % 4 == 0).int() * 3, lines % 4, masked, masks)
    make_ops().sample(logits.flatten(0, 1), own, picks, out := torch.zeros_like(lines))
    assert torch.equal(out, expected.flatten())
    assert torch.equal(own.computed, plain.computed) and torch.equal(own.seen, plain.seen)
    assert torch.equal(own.tokens[:, known : known + 4][expected >= 0], expected[expected >= 0])


@pytest.mark.parametrize("make_ops", [triton_ops, TorchOps])
def test_ranks_that_share_the_vocabulary_draw_what_one_would(make_ops):
    torch.manual_seed(0)
    plain = [s for s in SETTINGS if not s.keys() & {"top_k", "top_p", "min_p"}] * 2
    samplings, cuts = [Sampling(seed=i, **s) for i, s in enumerate(plain)], [0, 3, 2100, 4001]
    logits = torch.randn(len(samplings), cuts[-1]).round()  # ties across the cuts
    logits[:, :5] += 3
    logits[-1, 3000] = torch.nan
    expected = draw(TorchOps(), logits, samplings, banned=range(0, 4001, 3))
    offered = []

    def rank(first, stop, gather):
        part = Part(first, 2097, gather)
        return draw(
            make_ops(), logits[:, first:stop], samplings, None, range(0, 4001, 3), part, 4001
        )

    for first, stop in pairwise(cuts):  # once to learn what each rank offers
        rank(first, stop, lambda x: offered.append(x) or x)
    gathered = cycle([torch.cat(offered[at::2], dim=1) for at in range(2)])
    tokens, _ = rank(3, 2100, lambda _: next(gathered))
    assert tokens == expected[0] and tokens[-1] == -1 and max(tokens) > 2100


def expected_chances(logits, s):
    scores = logits[None].double()
    scores = RepetitionPenaltyLogitsProcessor(s.repetition_penalty)(
        torch.tensor([PROMPT + OUTPUT]), scores
    )
    for token in set(OUTPUT):
        scores[0, token] -= s.presence_penalty + s.frequency_penalty * OUTPUT.count(token)
    scores /= s.temperature
    for warp in (
        MinPLogitsWarper(s.min_p),
        TopKLogitsWarper(s.top_k or 999),
        TopPLogitsWarper(s.top_p),
    ):
        scores = warp(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("settings", [*SETTINGS[2:7], SETTINGS[1] | {"temperature": 1.0}])
def test_draws_follow_the_exact_distribution(settings):
    """On the CPU this draws from the twin, which the test above ties to the kernel."""
    torch.manual_seed(1)
    logits, count = torch.randn(60) * 1.2, 20_000
    logits[:6] += 2
    samplings = [Sampling(seed=seed, **settings) for seed in range(count)]
    drawn, _ = draw(triton_ops() if ON_GPU else TorchOps(), logits.repeat(count, 1), samplings)
    seen, chances = (
        torch.tensor(drawn).bincount(minlength=60),
        expected_chances(logits, samplings[0]),
    )
    assert not seen[chances == 0].any()
    assert chisquare(seen[chances > 0], chances[chances > 0] * count).pvalue > 1e-3


@pytest.mark.parametrize("allowed", [{31}, {0, 32, 2999}, set(range(5, 3000, 3))], ids=len)
def test_masks_come_before_the_filters(allowed):
    torch.manual_seed(0)
    logits = torch.randn(len(SETTINGS), 3000) * 3
    samplings = [Sampling(seed=seed, **settings) for seed, settings in enumerate(SETTINGS)]
    ours, theirs = (
        draw(ops, logits, samplings, banned=set(range(3000)) - allowed)[0]
        for ops in (triton_ops(), TorchOps())
    )
    assert ours == theirs and set(ours) <= allowed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("vocab", [50, 128256 if ON_GPU else 13001])
def test_the_kernel_scores_as_the_twin_does(vocab, dtype):
    torch.manual_seed(0)
    logits = (torch.randn(5, vocab) * 16).round().div(4).to(DEVICE, dtype)  # many ties
    logits[0, 1::4096], logits[1, :20] = 30, -torch.inf  # one lane's ids, and ids that are absent
    tokens, tops = torch.tensor([[1, 25, 7, 3, 49], [20, 20, -1, 0, 5]], device=DEVICE).int()
    ours, theirs = (tokens.new_full((5, 42), -7) for _ in range(2))
    triton_ops().score(logits, tokens, tops.clone(), ours)
    TorchOps().score(logits, tokens, tops, theirs)
    assert (ours[2] == -7).all()
    for row in (0, 1, 3, 4):
        top, floats = int(tops[row]), [0, *range(22, 22 + int(tops[row]))]
        torch.testing.assert_close(*(x[row, floats].view(torch.float32) for x in (ours, theirs)))
        ids, their_ids = (x[row, 2 : 2 + top] for x in (ours, theirs))
        assert ours[row, 1] == theirs[row, 1] and len(ids.unique()) == top
        assert torch.equal(logits[row, ids], logits[row, their_ids])


@pytest.mark.parametrize("ops", [TorchOps, triton_ops])
def test_bad_logits_fail_only_their_own_row(ops):
    logits = torch.randn(5, 3000)
    logits[0, 2999], logits[1, 7], logits[2], logits[3, :2990] = (
        torch.nan, torch.inf, torch.nan, -torch.inf
    )  # fmt: skip
    logits[4, 11] = 50
    filtered = Sampling(temperature=1, top_p=0.5, top_k=50)
    drawn, _ = draw(ops(), logits, [Sampling(), filtered, filtered, filtered, filtered])
    assert drawn[:3] == [-1] * 3 and drawn[3] >= 2990 and drawn[4] == 11
