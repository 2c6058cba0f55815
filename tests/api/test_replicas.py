"""Several engines behind one port."""

import asyncio
import signal
from types import SimpleNamespace

import openai
import pytest

from benchmarks.replicas import converse
from redshard_router.api.routing import SeenPrefixes, route
from redshard_router.messages import Adapter, Request
from tests.api import fake_engine
from tests.api.harness import Server, wait_for
from tests.api.test_lifecycle import failure_to_start
from tests.api.test_recovery import is_whole, signal_engine, status, stream

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def by_replica(server, name):
    metrics = server.metrics()
    return [metrics[f"replica_{name}:{replica}"] for replica in (0, 1)]


class Router:
    def __init__(self, pages=100):
        self.targets = [SimpleNamespace(seen=SeenPrefixes(), load=0, at=at) for at in (0, 1)]
        for target in self.targets:
            target.seen.pages = pages

    def send(self, prompt, loads=(0, 0), **fields):
        for target, load in zip(self.targets, loads, strict=True):
            target.load = load
        return route(Request(0, prompt, 1, **fields), 4, self.targets).at


def test_a_conversation_leaves_its_history_only_for_a_far_idler_replica():
    router = Router()
    assert router.send([1] * 8) == 0
    assert router.send([1] * 16, loads=(8, 0)) == 0
    assert router.send([1] * 24, loads=(120, 100)) == 0
    assert router.send([1] * 32, loads=(9, 0)) == 1
    assert router.send([1] * 40, loads=(0, 3)) == 1


def test_a_prefix_that_many_share_spreads_over_a_small_difference():
    router = Router()
    assert {router.send([1] * 40 + [at] * 4) for at in range(2, 12)} == {0}
    assert router.send([1] * 40, loads=(1, 0)) == 1


@pytest.mark.parametrize("other", [{"cache_salt": "a"}, {"adapter": Adapter("a", "/a", "1f")}])
def test_another_salt_or_adapter_is_another_prefix(other):
    router = Router()
    assert [router.send([1] * 8, **fields) for fields in ({}, {}, other)] == [0, 0, 1]


def test_what_a_pool_cannot_have_kept_is_forgotten():
    router = Router(pages=4)
    assert [router.send([token] * 8, loads=(0, 1)) for token in (1, 2, 3)] == [0, 0, 0]
    assert [router.send([token] * 8, loads=(1, 0)) for token in (1, 2, 3)] == [1, 0, 0]


def test_two_replicas_keep_the_hit_rate_of_one_and_share_the_load(folder):
    rates = []
    for flag in ("-dp=1", "-dp=2"):
        with Server(folder, flag, cache=True, journal=False, max_model_len=8192) as server:
            rates.append([asyncio.run(converse(server, 12, system, 2)) for system in (0, 512)])
    for (alone, _), (together, busiest) in zip(*rates, strict=True):
        assert together >= 0.9 * alone > 0.4 and busiest < 0.7


def test_limits_and_the_queue_are_the_whole_servers(folder):
    flags, shorter = ["-dp=2", "--max-num-queued-reqs=4"], {"1": {"max_model_len": 224}}
    with Server(folder, *flags, replicas=shorter) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 224
        assert server.metrics()["kv_cache_capacity_tokens"] == 4 * (256 + 224)
        queued = [stream(server, seed=fake_engine.STAY_QUEUED) for _ in range(4)]
        with pytest.raises(openai.RateLimitError):
            stream(server)
        wait_for(lambda: by_replica(server, "requests") == [2, 2])
        assert server.metrics()["requests_waiting"] == 4
        for chunks in queued:
            chunks.close()
        wait_for(server.is_idle)


def test_streams_move_off_a_lost_replica_and_the_server_is_ready_while_any_is(folder):
    with Server(folder, "-dp=2", replicas={"0": {"step_seconds": 0.5}}) as server:
        chunks = stream(server)
        first = next(chunks)
        signal_engine(server, signal.SIGKILL, never_ready=True)
        assert is_whole([first, *chunks])
        assert (by_replica(server, "ready"), status(server, "/health")) == ([0, 1], 200)
        assert is_whole(stream(server)) and by_replica(server, "routed_total") == [1, 2]

        wait_for(lambda: len(server.received("Start")) == 3)
        signal_engine(server, signal.SIGKILL, replica=1, never_ready=True)
        wait_for(lambda: len(server.received("Start")) == 4)
        assert (status(server, "/health"), status(server, "/health/live")) == (503, 200)
        waiting = [stream(server), stream(server)]
        signal_engine(server, signal.SIGKILL)
        assert all(map(is_whole, waiting)) and server.outcomes() == {"length": 4}
    assert "Restarting replica 1" in server.log


def test_a_request_that_kills_engines_fails_alone_and_takes_two_replicas_at_most(folder):
    with Server(folder, "-dp=3", step_seconds=0.003) as server:
        streams = [stream(server) for _ in range(6)]
        with pytest.raises(openai.APIError, match="failed 4 times on this request"):
            list(stream(server, seed=fake_engine.CRASH))
        assert all(map(is_whole, streams))
        assert server.outcomes() == {"length": 6, "error": 1}
    assert sum(f"Restarting replica {replica}" in server.log for replica in range(3)) == 2


def test_the_server_ends_only_when_no_replica_can_restart(folder):
    with Server(folder, "-dp=2") as server:
        signal_engine(server, signal.SIGKILL, refuse_to_start="the device is gone")
        wait_for(lambda: "Going on without replica 0" in server.log)
        assert is_whole(stream(server)) and status(server, "/health") == 200
        assert server.metrics()["kv_cache_capacity_tokens"] == 4 * 256
        signal_engine(server, signal.SIGKILL, replica=1, refuse_to_start="the device is gone")
        assert server.process.wait(30) == 1
    assert server.log.endswith("failed to restart 5 times: the device is gone\n")


def test_a_replica_that_cannot_start_stops_the_start(folder):
    options = '{"never_ready": true, "replicas": {"1": {"refuse_to_start": "no device"}}}'
    (folder / "fake_engine.json").write_text(options)
    assert failure_to_start(folder, "-dp=2").endswith("Cannot start: no device")
