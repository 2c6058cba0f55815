"""Short runs of the two long checks."""

import asyncio

from tests import chaos, soak


def test_replies_are_unchanged_by_kills_and_freezes(tmp_path):
    result = chaos.run(tmp_path, 3)
    assert result["restarts"] >= 3 and result["replies"] >= 12


def test_replies_are_unchanged_by_the_death_of_a_rank(tmp_path):
    result = chaos.run(tmp_path, 1, "--tensor-parallel-size=2", tokens=10, lengths=[9])
    assert result["restarts"] >= 1 and result["replies"] >= 6


def test_mixed_requests_and_aborts_leave_no_error_and_no_page_held(tmp_path):
    outcomes = asyncio.run(soak.run(tmp_path, requests=600, parts=1))
    assert outcomes[200] and outcomes[400]
