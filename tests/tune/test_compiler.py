import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from redshard_server.tune import compiler


def test_other_processes_fill_the_cache_and_outlive_failures(tmp_path):
    environ = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.tune.compile_candidates"]
    outcomes = json.loads(subprocess.check_output(command, env=environ))
    assert outcomes["crashed"]
    assert "power of 2" in outcomes["invalid"] or "CompilationError" in outcomes["invalid"]
    assert outcomes["sound"] is None
    assert outcomes["cached"] is True


@pytest.mark.parametrize(
    ("cpu", "memory", "processes"),
    [("max 100000", "max", 16), ("250000 100000", "max", 3), ("max 100000", "1000", 1)],
)
def test_a_containers_limits_bound_the_processes(tmp_path, monkeypatch, cpu, memory, processes):
    (tmp_path / "cpu.max").write_text(cpu + "\n")
    (tmp_path / "memory.max").write_text(memory + "\n")
    monkeypatch.setattr(compiler, "_CGROUP", tmp_path)
    monkeypatch.setattr(compiler, "_PROCESS_BYTES", 1 << 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    assert compiler.affordable_processes() == processes
