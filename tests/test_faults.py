"""Ways in which other servers have broken, and that no test of a single part would show."""

import json
import os
from contextlib import suppress

import psutil
import pytest

from redshard_router.messages import Request
from redshard_server.serve import ENGINE_MODULE
from tests.api.harness import RealServer, launch, wait_for
from tests.engine.test_scheduler import Harness
from tests.models.common import greedy, random_model
from tests.text.checkpoints import write_sentencepiece

PROMPT = list(range(100, 200))


def files(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture(scope="module")
def model():
    return random_model("llama", vocab_size=292)


@pytest.fixture(scope="module")
def snapshot(model, tmp_path_factory):
    """As Transformers 4 saved it and as the hub's cache links it, on a volume that is read-only."""
    root = tmp_path_factory.mktemp("cache")
    model.save_pretrained(blobs := root / "blobs", max_shard_size="200KB")
    write_sentencepiece(blobs, chat_template="{{ messages[0].content }}")
    config = json.loads((blobs / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    old = {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    (blobs / "config.json").write_text(json.dumps(config | old | {"rope_scaling": scaling}))
    (folder := root / "snapshots/main").mkdir(parents=True)
    for at, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(at)).chmod(0o444)
        (folder / path.name).symlink_to(f"../../blobs/{at}")
    folder.chmod(0o555)
    before = files(root)
    yield folder
    assert files(root) == before, "a mode does not stop root from writing"
    folder.chmod(0o755)


@pytest.fixture(scope="module")
def server(snapshot, tmp_path_factory):
    flags = ["--dtype=fp32", "--kv-cache-tokens=512"]
    with RealServer(snapshot, tmp_path_factory.mktemp("log"), *flags) as server:
        yield server


def complete(server, **fields):
    body = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def test_an_old_checkpoint_in_a_read_only_cache_of_links_serves(server, model):
    assert complete(server, temperature=0)["token_ids"] == greedy(model, PROMPT, 8)
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=chat).status_code == 200


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-4}, {"temperature": 1e-300}, {"top_p": 1e-300}]
)
def test_sampling_at_its_limits_is_greedy(server, model, fields):
    assert complete(server, **fields)["token_ids"] == greedy(model, PROMPT, 8)


def test_a_filter_leaves_the_logprobs_alone(server):
    plain = complete(server, temperature=0, echo=True, logprobs=3)["logprobs"]
    filtered = complete(server, temperature=1.5, top_k=1, echo=True, logprobs=3)["logprobs"]
    assert filtered == plain and len(plain["top_logprobs"][-1]) == 3


def test_the_engine_leaves_with_a_parent_that_is_killed_while_it_loads(tmp_path):
    write_sentencepiece(tmp_path)
    random_model("llama").config.save_pretrained(tmp_path)
    os.mkfifo(index := tmp_path / "model.safetensors.index.json")
    parent = launch(tmp_path, engine=ENGINE_MODULE)
    with wait_for(lambda: open_if_read(index), 120):
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        wait_for(lambda: all(map(has_exited, children)))
    assert children and parent.wait()


def open_if_read(pipe):
    """Its reader then waits for as long as it stays open."""
    with suppress(OSError):
        return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_preempted_request_resumes_only_once_all_of_it_fits():
    harness = Harness(prefix_caching=False, pages=40)
    harness.run(Request(0, [1] * 20, 100), Request(1, [2] * 100, 40))
    assert harness.preemptions == 1 and list(harness.reasons) == [0, 1]
