import random
import threading
from collections import Counter, defaultdict
from functools import partial

import pytest
from llguidance import LLMatcher, LLParserLimits
from msgspec.structs import replace

from redshard_router.engine import grammars, sharing, states
from redshard_router.engine.grammars import Grammars
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.plan import Capacity, Drafting
from redshard_router.engine.scheduler import Scheduler
from redshard_router.engine.sequence import Sequence
from redshard_router.engine.tables import most_pages
from redshard_router.messages import Request
from tests.engine.fake_worker import (
    PAIRS,
    POISON,
    VOCAB,
    FakeWorker,
    expected_output,
    expected_scores,
    next_token,
    vocabulary,
)


class Harness:
    def __init__(self, overlap=True, prefix_caching=True, vocabulary=vocabulary, **sizes):
        sizes = {"rows": 8, "step_tokens": 24, "free_tokens": 8, "pages": 40} | sizes
        capacity = Capacity(**{"page_size": 4} | sizes)
        self.scheduler = Scheduler(capacity, Grammars(vocabulary), prefix_caching)
        self.worker = FakeWorker(capacity)
        self.loop = StepLoop(self.scheduler, self.worker, overlap)
        self.output, self.reasons, self.cached = defaultdict(list), {}, {}
        self.requests, self.scores, self.prompt_scores = {}, defaultdict(list), defaultdict(list)
        self.preemptions = 0

    def add(self, request):
        self.requests[request.id] = request
        self.scheduler.add(request)

    def step(self):
        update = self.last = self.loop.step()
        for started in update.started:
            assert started.id not in self.cached
            self.cached[started.id] = started.cached_tokens
        for request_id, scores in update.prompt_scores:
            assert not self.output[request_id] and request_id not in self.reasons
            self.prompt_scores[request_id] += scores
        scored = [i for i in update.ids if self.requests[i].logprobs is not None]
        for request_id, score in zip(scored, update.scores, strict=True):
            self.scores[request_id].append(score)
        for request_id, token in zip(update.ids, update.tokens, strict=True):
            assert request_id in self.cached and request_id not in self.reasons
            self.output[request_id].append(token)
        for finished in update.finished:
            assert finished.id not in self.reasons
            self.reasons[finished.id] = finished.reason
        self.preemptions += update.preemptions
        self.check_pages()

    def check_pages(self):
        pool = self.scheduler.pool
        tables = (table for sequence in self.scheduler.running for table in sequence.tables)
        held = Counter(page for table in tables for page in table if page)
        assert sorted([*pool.free, *pool.idle, *held]) == list(range(1, pool.size + 1))
        assert pool.shared == held.total() - len(held)
        assert pool.holders == [held[page] for page in range(pool.size + 1)]

    def run(self, *requests):
        for request in requests:
            self.add(request)
        for _ in range(20_000):
            if self.loop.idle:
                return
            self.step()
        raise AssertionError("the scheduler stopped making progress")


def test_a_decode_step_reports_the_weights_and_each_held_page_once():
    harness = Harness(overlap=False, weight_bytes=1000, page_bytes=10)
    for request_id in (1, 2):
        harness.add(Request(request_id, list(range(1, 10)), max_tokens=8))
    harness.step()
    assert (harness.last.step[0], harness.last.step_bytes) == ("prefill", 0)
    harness.step()
    shared, own = 2, 1
    assert (harness.last.step[0], harness.last.step_bytes) == (
        "decode",
        1000 + 10 * (shared + 2 * own),
    )


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_gives_each_stage_an_equal_step(stages):
    harness = Harness(stages=stages, pages=200)
    harness.run(*(Request(i, [1, 2, i % VOCAB], max_tokens=30) for i in range(8)))
    steady = harness.worker.plans[4 * stages : 20 * stages]
    assert {len(plan.rows) for plan in steady} == {8 // stages}
    for at in range(len(steady) - stages):
        assert {row for plan in steady[at : at + stages] for row in plan.rows} == set(range(8))


@pytest.mark.parametrize(("overlap", "stages"), [(True, 1), (False, 1), (True, 3)])
@pytest.mark.parametrize("seed", range(20))
def test_random_arrivals_aborts_and_preemptions(seed, overlap, stages, monkeypatch):
    monkeypatch.setattr(states, "MIN_PAGES", 1)
    monkeypatch.setattr(sharing, "MIN_LENGTH", 4)
    monkeypatch.setattr(sharing, "MIN_SAVING", 8)
    if seed % 2:  # every mask counts as slow, and for half of these it stays so
        monkeypatch.setattr(grammars, "SLOW_SECONDS", -1)
        monkeypatch.setattr(grammars, "QUICK_SECONDS", seed % 4 - 2)
    monkeypatch.setattr(grammars, "MANY", 1 + seed % 4)
    rng = random.Random(seed)
    windows = [(0,), (0,), (0, 9), (0, 0, 3, 14), (0,)][seed % 5]
    pages = most_pages(windows, 4, 94) + rng.randint(0, 16)
    slots = 7 * (seed % 5 == 4)
    depths = [None, (3,), (1, 3, 7)][seed % 3 * (not slots)]
    drafting = depths and Drafting(depths=depths, tokens=24, from_history=seed > 15)
    harness = Harness(
        overlap, pages=pages, windows=windows, states=slots, stages=stages, drafting=drafting
    )
    stems = [rng.choices(range(VOCAB), k=40) for _ in range(2)]
    stems.append(stems[0][:16] + stems[1][:24])
    requests = []
    for _ in range(600):
        if rng.random() < 0.2:
            prompt = rng.choice(stems)[: rng.randint(1, 40)]
            prompt += rng.choices(range(VOCAB), k=rng.choice([0, 1, 9]))
            ends = rng.choice([{}] * 4 + [{"min_tokens": 9}, {"grammar": PAIRS}])
            request = Request(
                len(requests), prompt, rng.randint(1, 45), **ends,
                stop_tokens=frozenset([0] if ends or rng.random() < 0.3 else []),
                logprobs=rng.choice([None, None, 0, 3]), priority=rng.choice([0, 0, 0, -1, 1]),
                prompt_logprobs=rng.choice([None] * 5 + [0, 2]),
            )  # fmt: skip
            requests.append(request)
            harness.add(request)
        if requests and rng.random() < 0.08:
            harness.scheduler.abort(rng.choice(requests[-30:]).id)
        harness.step()
    harness.run()

    for request in requests:
        expected, output = expected_output(request), harness.output[request.id]
        if harness.reasons[request.id] == "abort":
            assert output == expected[: len(output)]
        else:
            assert output == expected
            stopped = expected[-1] in request.stop_tokens
            assert harness.reasons[request.id] == ("stop" if stopped else "length")
            wanted = expected_scores(request.prompt, 1, request.prompt_logprobs)
            assert harness.prompt_scores[request.id] == wanted
        wanted = expected_scores(request.prompt + output, len(request.prompt), request.logprobs)
        assert harness.scores[request.id] == wanted
    assert harness.preemptions and any(harness.cached.values())
    assert not drafting or any(plan.drafts for plan in harness.worker.plans)
    assert "abort" in harness.reasons.values()
    assert stages > 1 or any(plan.shared for plan in harness.worker.plans)
    assert (harness.last.running, harness.last.waiting, harness.last.kv_usage) == (0, 0, 0)


def test_a_request_may_fill_the_whole_pool():
    harness = Harness(pages=10)
    requests = [Request(i, [i] * 9, 31) for i in range(3)]
    harness.run(*requests)
    assert [harness.output[r.id] for r in requests] == [expected_output(r) for r in requests]


def test_windows_free_their_pages_so_that_a_long_request_fits():
    windows = (0, 8, 8, 8)
    harness = Harness(windows=windows, pages=most_pages(windows, 4, 200))
    requests = [Request(i, random.Random(i).choices(range(VOCAB), k=150), 50) for i in range(2)]
    harness.run(*requests)
    assert harness.scheduler.pool.size == 50 + 3 * 3
    assert [harness.output[r.id] for r in requests] == [expected_output(r) for r in requests]


def test_a_prefix_is_reused_as_far_as_every_window_is_still_cached():
    harness, prompt = Harness(windows=(0, 8), pages=100), random.Random(0).choices(range(5), k=80)
    harness.run(Request(0, [*prompt, 1], 1))
    harness.run(Request(1, [*prompt[:50], 6], 1))
    hit = harness.scheduler.tables.find(Sequence(Request(2, [*prompt, 1], 1), 0, None))
    harness.scheduler.pool.forget(hit.tables[1][18])
    harness.run(Request(2, [*prompt, 1], 1))
    assert harness.cached == {0: 0, 1: 48, 2: 72}


def test_recurrent_state_is_cached_near_a_prompts_end_and_where_prompts_part():
    harness, stem = Harness(states=8, pages=400), random.Random(0).choices(range(5), k=100)
    prompts = [stem + [5] * 100, stem + [5] * 197, stem + [6] * 9, stem + [1] * 9]
    for index, prompt in enumerate(prompts):
        harness.run(request := Request(index, prompt, 3))
        assert harness.output[index] == expected_output(request)
    assert harness.cached == {0: 0, 1: 192, 2: 0, 3: 100}


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = Harness()
    harness.run(*(Request(i, [1] * 60 + [i], 1) for i in range(5)))
    assert sum(sum(plan.counts) for plan in harness.worker.plans) == 60 + 5


def test_output_is_cached_for_the_next_turn():
    harness = Harness()
    harness.run(Request(0, [1, 2, 3], 14))
    harness.run(Request(1, [1, 2, 3, *harness.output[0], 4], 1))
    assert harness.cached[1] == 16


def test_prefix_caching_can_be_turned_off():
    harness = Harness(prefix_caching=False)
    harness.run(Request(0, [1] * 20, 9), Request(1, [1] * 20, 9))
    assert harness.cached == {0: 0, 1: 0}


def test_bad_logits_fail_one_request_and_leave_nothing_cached():
    harness = Harness()
    healthy = Request(1, [2] * 9, 9)
    harness.run(Request(0, [POISON] * 20, 5), healthy)
    harness.run(Request(2, [POISON] * 20, 5))
    assert harness.reasons == {0: "error", 1: "length", 2: "error"}
    assert harness.cached[2] == 0
    assert harness.output[1] == expected_output(healthy)


def test_a_long_prompt_does_not_pause_a_running_stream():
    harness = Harness(pages=100)
    harness.add(Request(0, [1], 200))
    harness.step()
    harness.run(Request(1, [2] * 150, 1))
    assert all(0 in plan.rows for plan in harness.worker.plans)


def test_nested_and_separate_prefixes_are_found_in_one_batch():
    harness = Harness(rows=32, step_tokens=8192, free_tokens=8192, pages=900, page_size=16)
    system, task, other = [1] * 2048, [2] * 3072, [3] * 4096
    prompts = [[*stem, 4, i] for i in range(4) for stem in (system, system + task, other, [i])]
    harness.run(*(Request(i, prompt, 4) for i, prompt in enumerate(prompts)))
    plan = next(p for p in harness.worker.plans if p.counts == [1] * len(prompts))
    runs = sorted((stop - first, length) for first, stop, length in plan.shared)
    assert runs == [(4, 4096), (4, 5120), (8, 2048)]


def test_only_equal_salts_share_a_prefix():
    harness = Harness()
    for index, salt in enumerate(["a", "", "0", "a", ""]):
        harness.run(Request(index, [1] * 9, 1, cache_salt=salt))
    assert list(harness.cached.values()) == [0, 0, 0, 8, 8]


def test_lower_priority_numbers_start_first():
    harness = Harness(rows=1)
    harness.run(*(Request(i, [i], 2, priority=p) for i, p in enumerate([0, 5, -1, 0])))
    assert list(harness.reasons) == [2, 0, 3, 1]


def test_a_compiling_grammar_delays_nobody_and_a_bad_one_fails_alone():
    released = threading.Event()
    harness = Harness(vocabulary=lambda: released.wait(60) and vocabulary())
    harness.add(Request(0, [1], 9, grammar='start: "123"'))
    harness.add(Request(1, [1], 9, grammar="start: nothing"))
    harness.add(Request(2, [1], 3))
    for _ in range(5):
        harness.step()
    assert harness.reasons == {2: "length"}
    released.set()
    harness.run()
    assert harness.reasons == {0: "stop", 1: "error", 2: "length"}
    assert harness.output[0] == [1, 2, 3]


def test_a_slow_mask_delays_nobody(monkeypatch):
    released, timed_mask = threading.Event(), grammars.Guide._timed_mask
    monkeypatch.setattr(grammars, "SLOW_SECONDS", -1)
    monkeypatch.setattr(
        grammars.Guide, "_timed_mask", lambda g: released.wait(60) and timed_mask(g)
    )
    harness, slow = Harness(), Request(0, [1], 9, grammar=PAIRS, stop_tokens=frozenset([0]))
    harness.add(slow)
    while not harness.output[0]:
        harness.step()
    harness.add(Request(1, [2], 9))
    for _ in range(12):
        harness.step()
    assert harness.reasons == {1: "length"} and len(harness.output[0]) == 1
    released.set()
    harness.run()
    assert harness.output[0] == expected_output(slow)


def test_requests_share_a_compiled_grammar():
    compiler = Grammars(vocabulary)
    first, second = compiler.start(PAIRS), compiler.start(PAIRS)
    assert first.compiled is second.compiled
    assert first.consume(1) is None and second.consume(3)


def test_a_slow_guide_gets_its_own_lexer_and_keeps_its_place(monkeypatch):
    compiled, compile_ = [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *own: compiled.append(1) or compile_(*own))
    monkeypatch.setattr(grammars, "SLOW_SECONDS", -1)
    monkeypatch.setattr(grammars, "QUICK_SECONDS", -1)
    harness, slow = Harness(), Request(0, [1], 9, grammar=PAIRS, stop_tokens=frozenset([0]))
    harness.run(slow)
    assert harness.output[0] == expected_output(slow) and len(compiled) == 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_that_exhausts_a_shared_lexer_fails_alone(monkeypatch, overlap):
    limits = LLParserLimits(max_lexer_states=40)
    monkeypatch.setattr(grammars, "LLMatcher", partial(LLMatcher, limits=limits))
    grammar = "start: /1[1-6]+0/ | /2[1-6]{90}/"
    easy, hard = (Request(n, [n], 70, grammar=grammar, output=[1 + n]) for n in range(2))
    alone, together = Harness(overlap, pages=99), Harness(overlap, pages=99)
    alone.run(easy)
    together.add(easy)
    together.add(hard)
    while not together.reasons:
        together.step()
    together.run(replace(easy, id=2))
    assert together.reasons == {0: "length", 1: "error", 2: "length"}
    assert together.output[0] == together.output[2] == alone.output[0]


def test_a_mask_that_fails_is_an_error_and_not_an_end():
    harness = Harness()
    harness.run(Request(0, [1], 9, grammar='start: "1" /[a-z]/', stop_tokens=frozenset([0])))
    assert harness.reasons == {0: "error"} and harness.output[0] == [1]


def test_a_long_prompt_lets_short_ones_pass_and_is_not_repeated():
    harness = Harness(pages=400, step_tokens=32)
    prompt = random.Random(0).choices(range(VOCAB), k=600)
    long, twin, short = Request(0, prompt, 1), Request(1, prompt, 1), Request(2, [1, 2, 3], 9)
    harness.add(long)
    for _ in range(4):
        harness.step()
    harness.run(short, twin)
    assert list(harness.reasons) == [2, 0, 1] and harness.cached[1] > 600 - 32
    assert [harness.output[r.id] for r in (long, short)] == [*map(expected_output, (long, short))]


def test_a_request_resumes_from_its_output():
    whole = Request(1, [1], 20, min_tokens=12, stop_tokens=frozenset([0]))
    expected, harness = expected_output(whole), Harness()
    harness.run(replace(whole, output=expected[:7]), Request(0, [4], 2, grammar=PAIRS, output=[2]))
    assert harness.output[1] == expected[7:]
    assert harness.output[0] == [next_token([4, 2], [3, 4, 5])]


def test_a_cached_prompt_passes_a_long_one_which_otherwise_takes_whole_steps():
    harness, rng = Harness(pages=400, step_tokens=32), random.Random(0)
    chat = rng.choices(range(VOCAB), k=100)
    harness.run(Request(0, chat, 1))
    harness.add(Request(1, rng.choices(range(VOCAB), k=900), 1))
    for _ in range(9):
        harness.step()
    assert harness.worker.plans[-1].counts == [32]
    harness.run(Request(2, [*chat, 1, 2], 1))
    assert list(harness.reasons) == [0, 2, 1]
