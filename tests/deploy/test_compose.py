"""docker-compose.yml, as Compose itself reads it."""

import json
import os
from pathlib import Path

import pytest
import yaml

from deploy.environment import PROJECT
from redshard_server.cli import container
from tests.deploy.tools import run

MONITORS = {"prometheus", "grafana"}


def services(*flags):
    words = ("--env-file", os.devnull, *flags, "config", "--format", "json")
    return json.loads(run("docker-compose", *words, env={}).stdout)["services"]


def test_by_default_the_server_gets_the_gpus():
    found = services()
    assert found.keys() == {"redshard", *MONITORS}
    server = found["redshard"]
    assert {device["source"] for device in server["devices"]} == {"/dev/kfd", "/dev/dri"}
    assert server["command"] == ["Qwen/Qwen3-1.7B"]


def test_the_cpu_profile_replaces_that_server_under_the_same_name():
    found = services("--profile", "cpu")
    assert found.keys() == {"redshard-cpu", *MONITORS}
    server = found["redshard-cpu"]
    assert "devices" not in server
    assert f"AS {server['build']['args']['DEVICE']}\n" in (PROJECT / "Dockerfile").read_text()
    scraping = yaml.safe_load((PROJECT / "deploy/prometheus/prometheus.yml").read_text())
    (name,), (port,) = server["networks"]["default"]["aliases"], server["ports"]
    assert scraping["scrape_configs"][0]["static_configs"] == [
        {"targets": [f"{name}:{port['target']}"]}
    ]


@pytest.mark.parametrize("profile", ["rocm", "cpu"])
def test_ports_stay_on_loopback_and_the_server_has_time_to_drain(profile):
    found = services("--profile", profile)
    assert [p["host_ip"] for service in found.values() for p in service["ports"]] == [
        "127.0.0.1"
    ] * 3
    for name in MONITORS:
        assert all(
            Path(v["source"]).is_dir() for v in found.pop(name)["volumes"] if v["type"] == "bind"
        )
    (server,) = found.values()
    settings = container.container_settings(server["command"], {})
    assert settings.port == server["ports"][0]["target"]
    assert settings.shutdown_timeout < int(server["stop_grace_period"].removesuffix("s"))
