"""Resolving a hub id with the real client, against a small hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from redshard_router.settings import StartupError
from redshard_router.text.chat_template import load_chat_template
from redshard_router.text.tokenizer import Tokenizer
from tests.text.checkpoints import write_sentencepiece

COMMIT = "c" * 40
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SMALL = {"config.json": "{}", "tokenizer.json": "{ }", "chat_template.jinja": "hello"}
SHARDED = SMALL | {"model.safetensors.index.json": INDEX, "one.safetensors": "1"}
UNWANTED = dict.fromkeys(["consolidated.safetensors", "model.bin", "onnx/config.json"], "x")
UNWANTED |= {"modeling.py": "x", "onnx/model.safetensors": "x", "model-Q4_0.gguf": "x"}
PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
GGUFS = ["m-Q4_K_M.gguf", "m-BF16.gguf", "m-f16.gguf", "mmproj-f16.gguf", *PARTS]
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
REPOSITORIES = {
    "org/single": SMALL | {"model.safetensors": "0"} | UNWANTED,
    "org/sharded": SHARDED | {"two.safetensors": "2"} | UNWANTED,
    "org/resaved": SMALL | {"model.safetensors.index.json": INDEX, "model.safetensors": "0"},
    "org/tools": SMALL | {"model.safetensors": "0", TOOL_TEMPLATE: "tools"},
    "org/holed": SHARDED,
    "org/pickled": SMALL | {"pytorch_model.bin": "0"},
    "org/adapter": {"adapter_config.json": "{}", "adapter_model.safetensors": "0"},
    "org/gated": SHARDED,
    "org/ggufs": {name: name for name in GGUFS},
    "org/gguf": SMALL | {"m-Q4_0.gguf": "0"},
    "org/lora": {"adapter_config.json": "{}", "adapter_model.safetensors": "0"} | UNWANTED,
}
RESOLVE = """
import os, sys
from redshard_router.settings import Settings, StartupError
from redshard_server.hub import resolve, resolve_adapter
try:
    options = {"download_dir": os.environ.get("FOLDER"), "trust_remote_code": "TRUST" in os.environ}
    settings = Settings(model=sys.argv[1], **options)
    print(resolve_adapter(settings, sys.argv[1]) if "lora" in sys.argv[1] else resolve(settings))
except StartupError as error:
    print(error)
"""


def digest(content):
    return hashlib.sha1(content.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        owner, name, action, _, file = [*path.split("/", 5)[1:], "", "", "", ""][:5]
        if (files := REPOSITORIES.get(f"{owner}/{name}")) is None:
            self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": digest(content)}
                for path, content in files.items()
            ]
            self.answer(200, json.dumps(tree))
        elif action != "resolve":
            listing = [{"rfilename": path} for path in files]
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": listing}))
        elif name == "gated":
            self.answer(401, "", {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(200, files[file], {"ETag": digest(files[file]), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def unplug(hub):
    hub.shutdown()
    hub.server_close()


@pytest.fixture
def resolve(hub, tmp_path):
    """In a process of its own, since the client reads its variables once, on import."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}

    def run(model, **variables):
        command = [sys.executable, "-c", RESOLVE, model]
        return subprocess.check_output(command, env=env | variables, text=True).strip()

    return run


@pytest.mark.parametrize("model", ["org/single", "org/sharded", "org/resaved"])
def test_only_what_is_read_is_downloaded_and_a_warm_cache_needs_no_network(hub, resolve, model):
    folder = resolve(model)
    assert set(os.listdir(folder)) == REPOSITORIES[model].keys() - UNWANTED.keys()
    unplug(hub)
    assert resolve(model) == folder


def test_the_template_for_tools_comes_too(resolve):
    assert Path(resolve("org/tools"), TOOL_TEMPLATE).read_text() == "tools"


def test_an_adapter_comes_alone_and_may_name_a_revision(resolve):
    files = os.listdir(resolve("org/lora@v2"))
    assert set(files) == REPOSITORIES["org/lora"].keys() - UNWANTED.keys()


def test_a_warm_cache_answers_when_the_hub_is_silent(resolve):
    folder = resolve("org/single")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert resolve("org/single", HF_ENDPOINT=endpoint, HF_HUB_ETAG_TIMEOUT="1") == folder


def test_a_folder_that_may_not_be_entered(tmp_path):
    (folder := tmp_path / "closed").mkdir(mode=0)
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    said = subprocess.check_output([*as_user, sys.executable, "-c", RESOLVE, folder], text=True)
    assert said.strip() == f"cannot read {folder}: Permission denied"


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_link_is_not_an_absent_file(name, tmp_path):
    write_sentencepiece(tmp_path).joinpath(name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("blobs/gone")
    with pytest.raises(StartupError, match=f"{name}: it links to blobs/gone, which is missing"):
        load_chat_template(tmp_path, Tokenizer(tmp_path))


def test_code_is_downloaded_only_if_trusted(resolve):
    assert not Path(resolve("org/single"), "modeling.py").exists()
    assert Path(resolve("org/single", TRUST="1"), "modeling.py").exists()


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("org/ggufs:F16", ["m-f16.gguf"]),
        ("org/ggufs:Q8_0", PARTS),
        (f"org/ggufs/{PARTS[1]}", PARTS),
        ("org/gguf", ["m-Q4_0.gguf"]),
    ],
)
def test_one_gguf_model_is_downloaded_and_then_found_offline(hub, resolve, tmp_path, model, files):
    path = resolve(model)
    assert path.endswith(f"{COMMIT}/{files[0]}")
    assert {file.name for file in tmp_path.rglob("*.gguf")} == {Path(file).name for file in files}
    unplug(hub)
    assert resolve(model) == path


def test_a_download_dir_is_the_cache(resolve, tmp_path):
    folder = Path(resolve("org/single", FOLDER=str(tmp_path / "elsewhere")))
    assert folder == tmp_path / "elsewhere/models--org--single/snapshots" / COMMIT


def test_an_interrupted_download_is_completed_or_named(resolve):
    shard = Path(resolve("org/sharded"), "two.safetensors")
    shard.unlink()
    resolve("org/sharded")
    assert shard.read_text() == "2"
    shard.unlink()
    assert "two.safetensors" in resolve("org/sharded", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/holed", "org/holed lacks two.safetensors"),
        ("org/ggufs", "org/ggufs has several GGUF models"),
        ("org/ggufs:Q2_K", "org/ggufs has no GGUF for Q2_K; it has Q8_0/m-Q8_0.gguf, m-BF16"),
        ("org/pickled", "org/pickled lacks model.safetensors or model.safetensors.index.json; pic"),
        ("org/adapter", "org/adapter is an adapter"),
        ("https://hub.example/a/b", "https://hub.example/a/b is neither a folder nor a hub id"),
        ("org/gated", "org/gated is gated"),
        ("org/absent", "org/absent is neither a folder nor a model on the hub"),
        ("some/deep/path", "some/deep/path is neither a folder nor a hub id"),
    ],
)
def test_a_model_that_cannot_be_had(resolve, model, cause):
    assert resolve(model).startswith(cause)


def test_a_file_is_not_taken_for_its_checkpoint(resolve, tmp_path):
    (path := tmp_path / "model.safetensors").touch()
    assert resolve(str(path)).endswith("name its folder")


def test_a_cold_cache_without_a_network(hub, resolve):
    unplug(hub)
    assert resolve("org/single").startswith("the cache lacks org/single")
