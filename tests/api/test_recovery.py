"""The engine's deaths, and overload, as a client and a probe see them."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.api import fake_engine
from tests.api.harness import MODEL, Server, wait_for

PROMPT = list(range(300, 307))


def stream(server, tokens=200, **fields):
    return server.client.completions.create(
        model=MODEL, prompt=PROMPT, max_tokens=tokens, stream=True,
        extra_body={"return_token_ids": True}, **fields,
    )  # fmt: skip


def is_whole(chunks, tokens=200):
    return [t for chunk in chunks for t in chunk.choices[0].token_ids] == (PROMPT * 99)[:tokens]


def signal_engine(server, number, replica=0, **next_options):
    (server.folder / "fake_engine.json").write_text(json.dumps(next_options))
    os.kill(int((server.folder / f"engine{replica or ''}.pid").read_text()), number)


def status(server, path):
    return server.http.get(path).status_code


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_resumes_where_it_stood(folder, fault):
    with Server(folder, "--engine-timeout=2", step_seconds=0.2) as server:
        chunks = stream(server)
        first = next(chunks)
        signal_engine(server, fault)
        assert is_whole([first, *chunks])
        assert server.received("Request")[-1]["output"][:1] == PROMPT[:1]
        assert server.received("Start")[-1]["settings"]["max_model_len"] == 256
        metrics = server.metrics()
        assert (metrics["engine_restarts_total"], metrics["prompt_tokens_total"]) == (1, 7)
        assert server.outcomes() == {"length": 1} and status(server, "/health") == 200


def test_a_stalled_engine_is_restarted_after_its_clients_have_left(folder):
    with Server(folder, "--engine-timeout=2") as server:
        signal_engine(server, signal.SIGSTOP)
        stream(server).close()
        wait_for(lambda: status(server, "/health") == 503)
        assert status(server, "/health/live") == 200
        assert wait_for(lambda: server.metrics()["engine_restarts_total"]) == 1


def test_clients_that_come_and_go_at_the_moment_of_death_get_no_error(folder):
    def client():
        while not done.is_set():
            stream(server, seed=fake_engine.HANG).close()

    done = threading.Event()
    with Server(folder, journal=False) as server, ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(client) for _ in range(8)]
        try:
            for count in range(1, 6):
                signal_engine(server, signal.SIGKILL, journal=False)
                wait_for(lambda n=count: server.metrics()["engine_restarts_total"] == n)
                wait_for(lambda: status(server, "/health") == 200)
        finally:
            done.set()
        assert [client.exception() for client in clients] == [None] * 8
        wait_for(server.is_idle)
    assert "Traceback" not in server.log


def test_an_engine_that_fails_on_every_prompt_ends_the_process(folder):
    with Server(folder, exit_in_step=True) as server:
        for prompt in "aaabc":
            assert server.http.post("/v1/completions", json={"prompt": prompt}).status_code == 500
        assert server.process.wait(30) == 1
    assert server.log.endswith("the engine failed on 3 different prompts in a row\n")


def test_a_restart_is_unready_but_live_and_queues_requests(folder):
    with Server(folder) as server:
        signal_engine(server, signal.SIGKILL, never_ready=True)
        wait_for(lambda: len(server.received("Start")) == 2)
        assert (status(server, "/health"), status(server, "/health/live")) == (503, 200)
        kept, dropped = stream(server), stream(server)
        assert server.metrics()["requests_waiting"] == 2
        dropped.close()
        wait_for(lambda: server.metrics()["requests_waiting"] == 1)
        signal_engine(server, signal.SIGKILL)
        assert is_whole(kept)
        assert len(server.received("Request")) == 1


@pytest.mark.parametrize("seed", [fake_engine.CRASH, fake_engine.BREAK])
@pytest.mark.parametrize("place", [0, 5])
def test_a_request_that_kills_the_engine_fails_alone(folder, seed, place):
    with Server(folder, step_seconds=0.003) as server:
        os.kill(engine := int((folder / "engine.pid").read_text()), signal.SIGSTOP)
        streams = [stream(server, seed=seed if at == place else 0) for at in range(8)]
        os.kill(engine, signal.SIGCONT)
        with pytest.raises(openai.APIError, match="failed 4 times on this request"):
            list(streams.pop(place))
        assert all(map(is_whole, streams))
        assert server.outcomes() == {"length": 7, "error": 1}
    assert "Traceback" not in server.log


def test_an_engine_that_cannot_restart_fails_open_requests_and_the_process(folder):
    with Server(folder) as server:
        waiting = stream(server, seed=fake_engine.STAY_QUEUED)
        signal_engine(server, signal.SIGKILL, refuse_to_start="the device is gone")
        with pytest.raises(openai.APIError, match="the device is gone"):
            list(waiting)
        assert server.process.wait(30) == 1
    assert server.log.endswith("the engine failed to restart 5 times: the device is gone\n")


@pytest.mark.parametrize("flag", ["--max-num-queued-reqs=3", "--max-num-queued-tokens=15"])
def test_a_full_queue_gives_429_before_any_stream(folder, flag):
    with Server(folder, flag) as server, ThreadPoolExecutor() as threads:
        running = [stream(server, seed=fake_engine.HANG) for _ in range(2)]
        list(threads.map(next, running))
        queued = [stream(server, seed=fake_engine.STAY_QUEUED) for _ in range(3)]
        with pytest.raises(openai.RateLimitError, match="overloaded") as refusal:
            stream(server)
        assert refusal.value.response.headers["retry-after"] == "1"
        reply = server.http.post("/generate", json={"inputs": "a"})
        assert (reply.status_code, reply.json()["error_type"]) == (429, "overloaded")
        assert server.http.post("/v1/messages", content=b"not parsed").status_code == 429
        queued.pop().close()
        wait_for(lambda: server.outcomes().get("abort"))
        assert is_whole(stream(server, 9), 9)
        for chunks in running + queued:
            chunks.close()
