"""Start-up, the engine's failures and shutdown, as an operator sees them."""

import asyncio
import fcntl
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import openai
import pytest
import uvloop

from redshard_router.api.server import with_copies
from tests.api import fake_engine
from tests.api.harness import MODEL, Server, launch, wait_for

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "a"}]}


def failure_to_start(model, *flags):
    """The one line that the command prints."""
    process = launch(model, *flags, stderr=subprocess.PIPE, text=True)
    [line] = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1
    return line


def engine_is_gone(folder):
    """The fake engine holds a lock on its pid file for as long as it lives."""
    with (folder / "engine.pid").open() as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure_to_start(folder, "--port", str(port))
    assert line.endswith(f"cannot listen on 127.0.0.1:{port}: Address already in use")


def test_a_crowd_is_accepted_in_a_few_turns_of_the_loop():
    accepted = []

    class Arrival(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            transport.close()

    async def count_turns(stack):
        listener, turns = socket.create_server(("127.0.0.1", 0)), 0
        for each in with_copies([listener]):
            server = await asyncio.get_running_loop().create_server(Arrival, sock=each)
            stack.callback(server.close)
        for _ in range(90):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        while len(accepted) < 90:
            await asyncio.sleep(0)
            turns += 1
        stack.close()
        return turns

    assert uvloop.run(count_turns(ExitStack())) < 10


def test_a_missing_folder(tmp_path):
    assert failure_to_start(tmp_path / "absent").endswith("absent is not a folder")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "lacks config.json"),
        ("tokenizer.json", None, "tokenizer.json: No such file"),
        ("tokenizer.json", "{", "tokenizer.json is not a tokenizer"),
        ("generation_config.json", "{", "generation_config.json is not valid JSON"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
        ("chat_template.jinja", "\n{% if %}", "invalid at line 2"),
        ("fake_engine.json", json.dumps({"refuse_to_start": "no\nshard"}), "start: no shard"),
        ("fake_engine.json", json.dumps({"exit_at_start": True}), "engine process has exited"),
    ],
)
def test_a_checkpoint_that_cannot_be_served(folder, name, content, cause):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    assert cause in failure_to_start(folder)


def test_the_engine_is_told_the_settings_and_has_its_own_session(folder):
    with Server(folder, "--dtype", "half", "--no-enable-prefix-caching") as server:
        [start] = server.received("Start")
        engine = int((folder / "engine.pid").read_text())
        assert os.getsid(engine) == engine
    assert (start["folder"], start["tokenizer_size"]) == (str(folder), 49152)
    assert start["settings"]["dtype"] == "float16"
    assert start["settings"]["enable_prefix_caching"] is False


def test_a_failed_request_fails_alone(fake_server):
    before, create = fake_server.metrics(), fake_server.client.chat.completions.create
    with pytest.raises(openai.InternalServerError, match="NaN"):
        create(**CHAT, seed=fake_engine.FAIL)
    with pytest.raises(openai.APIError, match="NaN"):
        list(create(**CHAT, seed=fake_engine.FAIL, stream=True))
    assert create(**CHAT).choices[0].finish_reason == "stop"
    assert fake_server.outcomes(before) == {"error": 2, "stop": 1}


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains_to_the_deadline(folder, ending, status):
    with Server(folder, "--shutdown-timeout", "2", step_seconds=0.02) as server:
        create = server.client.chat.completions.create
        endless = create(**CHAT, seed=fake_engine.HANG, stream=True)
        finite = create(**CHAT, max_tokens=18, stream=True)
        server.process.send_signal(ending)
        assert list(finite)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIConnectionError):
            create(**CHAT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == status
    assert engine_is_gone(folder)
    assert "Traceback" not in server.log


def test_the_engine_leaves_with_a_killed_parent(folder):
    with Server(folder) as server:
        assert not engine_is_gone(folder)
        server.process.kill()
        assert wait_for(lambda: engine_is_gone(folder))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_during_loading_leaves_no_traceback_and_no_engine(folder, ending, status):
    (folder / "fake_engine.json").write_text(json.dumps({"never_ready": True}))
    process = launch(folder, stderr=subprocess.PIPE, text=True)
    wait_for((folder / "journal.jsonl").exists)
    process.send_signal(ending)
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", status)
    assert engine_is_gone(folder)


def test_a_second_interrupt_cuts_the_drain_short(folder):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    with Server(folder, "--shutdown-timeout", "500") as server:
        endless = server.client.chat.completions.create(**CHAT, seed=fake_engine.HANG, stream=True)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: not is_listening())
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 130
    assert "Traceback" not in server.log
