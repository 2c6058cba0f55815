"""The Slurm job, with an `srun` that runs each node in turn and an `apptainer` that only talks."""

import os
import subprocess

import pytest
from torch.distributed.run import get_args_parser

from deploy.environment import PROJECT
from redshard_server.cli import container

_PROGRAMS = {
    "srun": 'while [ "$1" != sh ]; do shift; done; for n in 0 1; do SLURM_NODEID=$n "$@"; done',
    "apptainer": 'shift 4; echo "${PET_NODE_RANK:-0} $VLLM_API_KEY $*"',
    "hostname": "echo first",
}


@pytest.fixture
def submit(tmp_path):
    for name, text in _PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run(nodes, *words):
        job = {"JOB_ID": 123456, "JOB_NUM_NODES": nodes, "CPUS_PER_TASK": 56, "GPUS_ON_NODE": 8}
        environ = {f"SLURM_{name}": str(value) for name, value in job.items()}
        environ["PATH"] = f"{tmp_path}:{os.defpath}"
        command = ["bash", PROJECT / "deploy/slurm/serve.sbatch", *words]
        said, *lines = subprocess.check_output(command, cwd=tmp_path, env=environ).splitlines()
        assert said.endswith(b"http://first:23456")
        return [line.decode().split() for line in lines]

    return run


def test_one_node_serves_behind_a_new_key(submit, tmp_path):
    ((_, key, *words),) = submit(1, "a/b", "--tensor-parallel-size", "8")
    settings = container.container_settings(words, {})
    assert (settings.port, settings.tensor_parallel_size) == (23456, 8)
    assert (tmp_path / "redshard-123456.key").read_text() == f"{key}\n"


def test_several_nodes_meet_through_torchrun(submit, monkeypatch):
    lines = submit(2, "a/b")
    assert len(lines) == 2 and lines[0][1] == lines[1][1]
    for node, (rank, _, program, *words) in enumerate(lines):
        monkeypatch.setenv("PET_NODE_RANK", rank)
        run = get_args_parser().parse_args(words)
        assert (program, run.node_rank, run.master_addr) == ("torchrun", node, "first")
        assert (run.nnodes, run.nproc_per_node, run.training_script) == ("2", "8", "redshard")
        assert run.training_script_args == ["launch", "a/b", "--port", "23456"]
