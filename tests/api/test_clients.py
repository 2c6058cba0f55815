"""Clients that leave, stall or send a great deal."""

import json
import socket
import threading

import pytest

from redshard_router.api.large_bodies import INLINE_MARKS
from tests.api import fake_engine
from tests.api.harness import Server, wait_for
from tests.text.checkpoints import SMOLLM, copy_tokenizer

# About half a second of tokenising.
LONG_TEXT = " one two three four" * 200_000
# Sixteen characters a token, so that a reply soon fills every buffer on its way.
FLOOD = {"prompt": "=" * 16, "seed": fake_engine.BURST, "stream": True}


@pytest.fixture(scope="module")
def roomy_server(tmp_path_factory):
    folder = copy_tokenizer(SMOLLM, tmp_path_factory.mktemp("roomy"))
    with Server(folder, max_model_len=10**8) as server:
        yield server
    assert len(server.log.splitlines()) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("state", "gauge"),
    [
        (fake_engine.STAY_QUEUED, "requests_waiting"),
        (fake_engine.STAY_IN_PREFILL, "requests_running"),
        (fake_engine.HANG, "requests_running"),
    ],
)
def test_a_disconnect_aborts_the_request(fake_server, state, gauge, stream):
    wait_for(fake_server.is_idle)
    before = fake_server.metrics()
    with fake_server.send_raw(prompt=" one", seed=state, stream=stream):
        wait_for(lambda: fake_server.metrics()[gauge] == 1)
    wait_for(fake_server.is_idle)
    assert fake_server.received("Abort")[-1]["id"] == fake_server.received("Request")[-1]["id"]
    assert fake_server.outcomes(before) == {"abort": 1}


def test_a_disconnect_during_the_upload_has_one_outcome(fake_server):
    before = fake_server.metrics()
    with socket.create_connection(("127.0.0.1", fake_server.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{"
        )
    assert wait_for(lambda: fake_server.outcomes(before)) == {"abort": 1}


def test_a_disconnect_during_tokenising_never_reaches_the_engine(roomy_server):
    before, submitted = roomy_server.metrics(), len(roomy_server.received("Request"))
    with roomy_server.send_raw(prompt=LONG_TEXT):
        for _ in range(40):
            roomy_server.http.get("/health")
    assert wait_for(lambda: roomy_server.outcomes(before)) == {"abort": 1}
    assert len(roomy_server.received("Request")) == submitted


def test_others_are_served_while_a_long_prompt_is_tokenised(roomy_server):
    def ask(prompt):
        reply = roomy_server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens"]

    counts = []
    long = threading.Thread(target=lambda: counts.append(ask(LONG_TEXT)))
    long.start()
    while long.is_alive():
        counts.append(ask(" one"))
    assert counts.index(800_000) > 20


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/chat/completions"])
def test_a_body_of_very_many_blocks_is_answered_or_refused_as_a_small_one_is(roomy_server, route):
    def ask(last):
        blocks = [*[{"type": "text", "text": "a"}] * (INLINE_MARKS // 4), last]
        body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1}
        return roomy_server.http.post(route, json=body)

    assert ask({"type": "text", "text": "b"}).status_code == 200
    refusal = ask({"type": "text", "text": 5})
    assert refusal.status_code == 400 and f"content[{INLINE_MARKS // 4}].text" in refusal.text


def test_every_request_has_one_outcome_however_it_races(fake_server):
    before = fake_server.metrics()
    for count in range(60):
        ask = {"prompt": " one two", "max_tokens": 1 + count % 4, "stream": True}
        with fake_server.send_raw(**ask, stop=["two"] * (count % 3 == 0)) as connection:
            for _ in range(1 + count % 2):
                if b"[DONE]" in connection.recv(1 << 16):
                    break
    wait_for(fake_server.is_idle)
    assert sum(fake_server.outcomes(before).values()) == 60


def test_a_slow_reader_loses_nothing_and_delays_nobody(roomy_server):
    before, tokens = roomy_server.metrics(), 500_000
    with roomy_server.http.stream(
        "POST", "/v1/completions", json=FLOOD | {"max_tokens": tokens}
    ) as slow:
        wait_for(lambda: roomy_server.outcomes(before) == {"length": 1})
        assert roomy_server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        events = slow.read().split(b"\n\n")[:-2]
    texts = [json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events]
    assert "".join(texts) == FLOOD["prompt"] * tokens
    assert max(map(len, texts)) > 10 * fake_engine.BURST_TOKENS * 16, "the writer never blocked"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="the timeout is Linux's")
def test_a_reader_that_takes_nothing_is_dropped(folder):
    with (
        Server(folder, write_timeout=1, max_model_len=10**8, step_seconds=0.02) as server,
        server.send_raw(**FLOOD, max_tokens=10**7),
    ):
        assert wait_for(server.outcomes) == {"abort": 1}
        assert wait_for(server.is_idle)
