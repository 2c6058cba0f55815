"""Runs the real `redshard serve` in a process of its own, in front of a fake or real engine."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from redshard_server.serve import ENGINE_MODULE

ROOT = Path(__file__).parents[2]
MODEL = "fake"
FAKE_ENGINE = "tests.api.fake_engine"
_LAUNCH = """
import signal, sys
from redshard_router.api import supervisor
from redshard_server import cli, serve
supervisor.RETRY_SECONDS = 0.05
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
serve.ENGINE_MODULE = "{engine}"
serve.WRITE_TIMEOUT_SECONDS = {write_timeout}
try:
    sys.exit(cli.main())
finally:
    assert not {{"torch", "transformers"}} & sys.modules.keys()
"""


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def launch(model, *flags, write_timeout=60, engine=FAKE_ENGINE, env=(), **how):
    command = [sys.executable, "-c", _LAUNCH.format(write_timeout=write_timeout, engine=engine)]
    command += ["serve", str(model), "--port", "0", "--served-model-name", MODEL, *flags]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT), **dict(env)}, **how)


class Server:
    """`folder` holds a tokenizer, and `options` are the fake engine's."""

    def __init__(self, folder, *flags, write_timeout=60, **options):
        self.folder = folder
        (folder / "fake_engine.json").write_text(json.dumps(options))
        with (folder / "log").open("w") as log:
            self.process = launch(folder, *flags, write_timeout=write_timeout, stderr=log)

    def __enter__(self):
        try:
            wait_for(lambda: "Serving" in self.log or self.process.poll() is not None, 300)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url, port = re.search(r"(http://127.0.0.1:(\d+))", self.log).groups()
        self.port = int(port)
        self.http = httpx.Client(base_url=self.url, timeout=30)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self.anthropic.close()
        self.process.terminate()
        try:
            self.process.wait(10)
        finally:
            self.process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def received(self, kind):
        """The messages of one type that the engine has got."""
        lines = (self.folder / "journal.jsonl").read_text().split("\n")[:-1]
        return [message for message in map(json.loads, lines) if message["type"] == kind]

    def metrics(self):
        """By name without `redshard_`, and with any label's value after a colon."""
        return {
            ":".join([sample.name.removeprefix("redshard_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name.startswith("redshard_")
        }

    def outcomes(self, since=None):
        """The outcomes counted since an earlier result of `metrics`."""
        return {
            name.partition(":")[2]: change
            for name, value in self.metrics().items()
            if name.startswith("requests_total") and (change := value - (since or {}).get(name, 0))
        }

    def is_idle(self):
        now = self.metrics()
        return now["requests_running"] == now["requests_waiting"] == now["kv_cache_usage"] == 0

    def send_raw(self, **fields):
        """Send a completion request on a socket of its own, and read nothing."""
        body = json.dumps(fields).encode()
        connection = socket.socket()
        connection.settimeout(30)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b" % (len(body), body)
        )
        return connection


class RealServer(Server):
    """In front of the real engine. `folder` only takes the log."""

    def __init__(self, model, folder, *flags, env=()):
        self.folder = folder
        with (folder / "log").open("w") as log:
            self.process = launch(model, *flags, engine=ENGINE_MODULE, env=env, stderr=log)
