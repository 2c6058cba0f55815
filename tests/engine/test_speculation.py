"""How deep the scheduler drafts. The fake worker's drafts are right four times in five."""

from types import SimpleNamespace

import pytest

from redshard_router.engine.plan import Drafting
from redshard_router.messages import Request
from tests.engine.fake_worker import PAIRS, expected_output
from tests.engine.test_scheduler import Harness


def drafting_share(requests, token_cost=0.0, lucky=True, from_history=False):
    drafting = Drafting(depths=(1, 3, 7), tokens=16, from_history=from_history)
    harness = Harness(rows=16, pages=2000, drafting=drafting)
    harness.worker.seconds = lambda plan: 1 + token_cost * sum(plan.counts)
    if not lucky:
        harness.worker.luck = SimpleNamespace(random=lambda: 1)
    harness.run(*requests)
    assert [harness.output[r.id] for r in requests] == [expected_output(r) for r in requests]
    return sum(bool(plan.drafts) for plan in harness.worker.plans) / len(harness.worker.plans)


def test_it_drafts_where_that_pays():
    assert drafting_share([Request(0, [1], 300)]) > 0.9


def test_it_drafts_under_a_grammar():
    requests = [Request(n, [n], 40, grammar=PAIRS, stop_tokens={0}) for n in range(6)]
    assert drafting_share(requests) > 0.3


@pytest.mark.parametrize(
    ("requests", "how"),
    [
        pytest.param([Request(0, [1], 300)], {"token_cost": 10}, id="tokens are dear"),
        pytest.param([Request(0, [1], 300)], {"token_cost": 0.5, "lucky": False}, id="wrong"),
        pytest.param([Request(n, [1], 100) for n in range(9)], {}, id="under load"),
        pytest.param([Request(0, [1], 20)], {"from_history": True}, id="nothing repeats"),
    ],
)
def test_it_seldom_drafts_where_that_does_not(requests, how):
    assert drafting_share(requests, **how) < 0.12


def test_windows_free_their_pages_though_every_step_crosses_a_page():
    drafting = Drafting(depths=(3,), tokens=16, from_history=False)
    harness, held = Harness(pages=400, windows=(0, 8), drafting=drafting), []
    harness.worker.luck = SimpleNamespace(random=lambda: 0)
    harness.add(Request(0, [1], 200))
    while not harness.loop.idle:
        harness.step()
        held.append(round(harness.last.kv_usage * 400))
    assert 50 <= max(held) <= 51 + 5
