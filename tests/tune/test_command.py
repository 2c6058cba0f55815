"""`redshard tune`, with an engine that checks what it is asked and ends as it is told."""

import os
import signal
import socket
import sys

import pytest

from redshard_router.engine.link import Link
from redshard_router.messages import Failed, Ready
from redshard_server import cli
from redshard_server.tune import command


@pytest.mark.parametrize(
    ("words", "ending", "status", "message"),
    [
        ("tune", "ready", 0, ""),
        ("launch tune", "ready", 0, ""),
        ("tune", "failed", 1, "no GPU"),
        ("tune", "died", 1, "the engine died"),
        ("tune --device cpu", "ready", 2, "nothing to tune"),
    ],
)
def test_the_status_is_the_engines(tmp_path, monkeypatch, caplog, words, ending, status, message):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(os, "environ", os.environ | {"PYTHONPATH": os.getcwd(), "ENDING": ending})
    monkeypatch.setattr(command, "ENGINE_MODULE", __name__)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli, "configure_logging", lambda **_: None)
    assert cli.main([*words.split(), str(tmp_path), "--api-key", "secret"]) == status
    assert message in caplog.text


if __name__ == "__main__":
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    (start,) = link.receive(wait=True)
    assert (start.settings.retune, start.settings.device, start.settings.api_key) == (1, "cuda", ())
    if (ending := os.environ["ENDING"]) != "died":
        link.send(Ready(1, 1, 1, 1) if ending == "ready" else Failed("no GPU"))
