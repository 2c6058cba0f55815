"""The real server with several ranks: on one node, and on two through torchrun."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from redshard_server.parallel.processes import FOLLOWER_MODULE
from redshard_server.serve import ENGINE_MODULE
from tests.api.harness import RealServer, launch, wait_for
from tests.models.common import greedy, random_model
from tests.text.checkpoints import SMOLLM, write_sentencepiece

CPU = ["--device=cpu", "--dtype=float32", "--kv-cache-tokens=512"]
PROMPT = [1, 57, 260, 99, 13, 288, 42]
BODY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
BODY |= {"return_token_ids": True}


def descendants(process, module=None):
    found = psutil.Process(process.pid).children(recursive=True)
    return [child for child in found if not module or module in words(child)]


def words(process):
    """Empty once it has exited, even if nobody has collected it."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, model = write_sentencepiece(tmp_path_factory.mktemp("tiny")), random_model("llama")
    model.save_pretrained(folder)
    return folder, greedy(model, PROMPT, 12)


def test_smollm_runs_on_three_ranks_that_stay_private_and_die_with_the_server(tmp_path):
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), PROMPT, 12)
    elsewhere = {"GLOO_SOCKET_IFNAME": "missing0"}
    with RealServer(folder, tmp_path, *CPU, "--tensor-parallel-size=3", env=elsewhere) as server:
        reply = server.http.post("/v1/completions", json=BODY, timeout=300).json()
        assert reply["choices"][0]["token_ids"] == expected
        followers = descendants(server.process, FOLLOWER_MODULE)
        ranks = descendants(server.process, ENGINE_MODULE) + followers
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert len(ranks) == 3 and sockets
        assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)

        for rank in ranks:  # so that none can notice for itself
            rank.suspend()
        server.process.kill()
        wait_for(lambda: not any(map(words, ranks)))


def test_a_frozen_first_rank_is_replaced_without_waiting_for_the_step_timeout(tiny, tmp_path):
    folder, expected = tiny
    with RealServer(folder, tmp_path, *CPU, "--tensor-parallel-size=2") as server:
        assert server.http.post("/v1/completions", json=BODY, timeout=300).is_success
        descendants(server.process, ENGINE_MODULE)[0].suspend()
        reply = server.http.post("/v1/completions", json=BODY, timeout=300).json()
        assert reply["choices"][0]["token_ids"] == expected
        assert server.metrics()["engine_restarts_total"] == 1


def test_ranks_that_are_still_starting_die_with_the_server(tiny):
    server = launch(tiny[0], *CPU, "--pipeline-parallel-size=2", engine=ENGINE_MODULE)
    try:
        wait_for(lambda: descendants(server, FOLLOWER_MODULE), 120)
        everyone = descendants(server)
    finally:
        server.kill()
        server.wait()
    wait_for(lambda: not any(map(words, everyone)), 120)


@contextmanager
def two_nodes():
    """Gives the command prefix of each. They reach only each other, as 192.0.2.1 and .2."""
    names = [f"redshard-{os.getpid()}-{node}" for node in range(2)]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    with ExitStack() as stack:
        for name in names:
            if not (shutil.which("ip") and ip(f"netns add {name}")):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        assert ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names, 1):
            assert ip(f"-n {name} address add 192.0.2.{host}/24 dev wire")
            assert ip(f"-n {name} link set wire up") and ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


ASK = """
import sys, urllib.request
body, kind = sys.argv[1].encode(), {"content-type": "application/json"}
request = urllib.request.Request("http://192.0.2.1:8000/v1/completions", body, kind)
for line in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
    if line.startswith(b"data: {"):
        print(line[6:].decode(), end="", flush=True)
"""


def test_two_nodes_serve_one_model_and_survive_the_loss_of_a_rank(tiny, tmp_path):
    (folder, expected), log = tiny, tmp_path / "log"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    serve = ["-m", "redshard_server", "serve", str(folder), "--host=192.0.2.1", *CPU]
    with two_nodes() as nodes, log.open("w") as output, ExitStack() as stack:
        agents = []
        for rank, node in enumerate(nodes):
            where = [f"--node-rank={rank}", "--master-addr=192.0.2.1", "--master-port=29500"]
            agents.append(subprocess.Popen([*node, *torchrun, *where, *serve], stderr=output))
            stack.callback(agents[-1].kill)

        def stream(**changes):
            body = json.dumps(BODY | {"stream": True} | changes)
            command = [*nodes[1], sys.executable, "-c", ASK, body]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
                for line in client.stdout:
                    yield from json.loads(line)["choices"][0]["token_ids"]

        wait_for(lambda: "Serving" in log.read_text() or agents[0].poll() is not None, 300)
        assert "with --pipeline-parallel-size 2" in log.read_text(), log.read_text()
        assert list(stream()) == expected
        (follower,) = descendants(agents[1], FOLLOWER_MODULE)
        follower.kill()
        assert list(stream()) == expected
        assert "Restarting the engine: rank 1 has exited" in log.read_text()

        everyone = descendants(agents[0]) + descendants(agents[1])
        assert next(draining := stream(max_tokens=100)) == expected[0]
        for agent in agents:
            agent.terminate()
        assert len(list(draining)) == 99
        for agent in agents:
            agent.wait(120)
        wait_for(lambda: not any(map(words, everyone)))
