"""Adapters on the real server, from the command line and through the routes that load them."""

import shutil
from types import SimpleNamespace

import psutil
import pytest

from redshard_router.peft import CONFIG
from redshard_server.serve import ENGINE_MODULE
from tests.api.harness import MODEL, RealServer, Server, wait_for
from tests.lora.common import fine_tuned
from tests.models.common import greedy, random_model
from tests.text.checkpoints import SMOLLM, copy_tokenizer, update_json

PROMPT = list(range(500, 540))
HELLO = [{"role": "user", "content": "Hello"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = copy_tokenizer(SMOLLM, tmp_path_factory.mktemp("tuned"))
    (base := random_model("qwen3", vocab_size=49152, hidden_size=32)).save_pretrained(folder)
    models = {name: fine_tuned(base, folder / name, seed) for seed, name in enumerate("ab")}
    expected = {name: greedy(model, PROMPT, 6) for name, model in (models | {MODEL: base}).items()}
    assert len({tuple(tokens) for tokens in expected.values()}) == 3
    return SimpleNamespace(folder=folder, expected=expected)


@pytest.fixture(scope="module")
def server(files):
    flags = ["--lora-modules", f"team/a={files.folder / 'a'}", "--allow-runtime-lora-updating"]
    flags += ["--max-loras=1", "--api-key=none", "--dtype=fp32", "--kv-cache-tokens=1024"]
    with RealServer(files.folder, files.folder, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        server.http.headers["x-api-key"] = "none"
        yield server


def ask(server, model, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 6, "temperature": 0} | fields
    return server.http.post("/v1/completions", json=body | {"return_token_ids": True})


def complete(server, model, **fields):
    """The tokens, and how many of the prompt's were cached."""
    reply = ask(server, model, **fields).json()
    assert reply["model"] == model
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def load(server, name, folder, **fields):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(folder), **fields})


def test_an_adapter_is_listed_and_has_a_cache_of_its_own(server, files):
    listed = {model.id: (model.root, model.parent) for model in server.client.models.list()}
    assert listed == {MODEL: (MODEL, None), "team/a": (str(files.folder / "a"), MODEL)}
    assert server.http.get("/v1/models/team/a").json()["parent"] == MODEL
    assert complete(server, MODEL) == (files.expected[MODEL], 0)
    assert complete(server, "team/a") == (files.expected["a"], 0)
    assert complete(server, "team/a") == (files.expected["a"], 32)
    assert ask(server, "team/b").status_code == 404


def test_every_dialect_chooses_by_name(server):
    def texts(model):
        how = {"model": model, "extra_body": {"temperature": 0}}
        chat = server.client.chat.completions.create(messages=HELLO, max_tokens=16, **how)
        response = server.client.responses.create(input=HELLO, max_output_tokens=16, **how)
        message = server.anthropic.messages.create(messages=HELLO, max_tokens=16, **how)
        assert chat.model == response.model == message.model == model
        assert chat.choices[0].message.content == response.output_text == message.content[0].text
        body = {"inputs": "Hello", "parameters": {"adapter_id": model, "max_new_tokens": 6}}
        text = server.http.post("/generate", json=body).json()["generated_text"]
        assert text == ask(server, model, prompt="Hello").json()["choices"][0]["text"]
        return response.output_text, text

    assert all(ours != base for ours, base in zip(texts("team/a"), texts(MODEL), strict=True))


def test_other_contents_under_the_same_name_share_nothing(server, files, tmp_path):
    own = {"cache_salt": "reloading"}
    shutil.copytree(files.folder / "a", tmp_path, dirs_exist_ok=True)
    assert load(server, "x", tmp_path).text == "Success: LoRA adapter 'x' added successfully."
    assert complete(server, "x", **own) == (files.expected["a"], 0)

    shutil.copytree(files.folder / "b", tmp_path, dirs_exist_ok=True)
    assert "already loaded" in load(server, "x", tmp_path).text
    assert load(server, "x", tmp_path, load_inplace=True).status_code == 200
    assert complete(server, "x", **own) == (files.expected["b"], 0)

    update_json(tmp_path / CONFIG, lora_alpha=0)
    assert server.http.post(UNLOAD, json={"lora_name": "x"}).status_code == 200
    assert ask(server, "x").status_code == 404
    assert server.http.post(UNLOAD, json={"lora_name": "x"}).status_code == 404
    assert load(server, "x", tmp_path).status_code == 200
    assert complete(server, "x", **own) == (files.expected[MODEL], 0)


def test_files_that_change_or_go_fail_only_their_own_requests(server, files, tmp_path):
    shutil.copytree(files.folder / "b", tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / CONFIG, lora_alpha=7)
    assert load(server, "fickle", tmp_path).status_code == 200
    update_json(tmp_path / CONFIG, lora_alpha=8)
    assert "have changed" in (reply := ask(server, "fickle")).text and reply.status_code == 500
    (tmp_path / CONFIG).unlink()
    assert f"lacks {CONFIG}" in ask(server, "fickle").text
    assert complete(server, "team/a")[0] == files.expected["a"]
    assert server.metrics()["engine_restarts_total"] == 0


def test_a_refused_load_changes_nothing(server, files, tmp_path):
    good = files.folder / "b"
    fine_tuned(random_model("qwen3"), tmp_path / "wider")
    fine_tuned(random_model("qwen3", hidden_size=32), tmp_path / "large", r=17)
    for name, folder, words in [
        ("team/a", tmp_path / "wider", "has shape"),
        ("team/a", tmp_path / "large", "--max-lora-rank is 16"),
        ("team/a", tmp_path / "absent", "not a folder"),
        ("team/a", "/" + "x" * 999, "not a folder"),
        ("team/a", "/\0", "lora_path"),
        (MODEL, good, "base model"),
        ("", good, "lora_name"),
        ("two\nlines", good, "lora_name"),
    ]:
        reply = load(server, name, folder, load_inplace=True)
        assert reply.status_code == 400 and words in reply.text
    for route in (LOAD, UNLOAD):
        body = {"lora_name": "team/a", "lora_path": str(good), "load_inplace": True}
        assert server.http.post(route, json=body, headers={"x-api-key": "no"}).status_code == 401
    assert complete(server, "team/a")[0] == files.expected["a"]


def test_a_request_keeps_its_adapter_through_unloading_and_a_restart(server, files):
    assert load(server, "brief", files.folder / "b").status_code == 200
    long = {"max_tokens": 400, "ignore_eos": True}
    expected = ask(server, "brief", **long).json()["choices"][0]["text"]
    children = psutil.Process(server.process.pid).children()
    (engine,) = (child for child in children if ENGINE_MODULE in child.cmdline())
    engine.suspend()
    stream = server.client.completions.create(
        model="brief", prompt=PROMPT, temperature=0, stream=True, extra_body=long
    )
    assert server.http.post(UNLOAD, json={"lora_name": "brief"}).status_code == 200
    labels = 'max_lora="1",running_lora_adapters="",waiting_lora_adapters="brief"'
    wait_for(lambda: f"vllm:lora_requests_info{{{labels}}}" in server.http.get("/metrics").text)
    engine.kill()
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert server.metrics()["engine_restarts_total"] == 1


def test_the_routes_are_off_by_default(tmp_path):
    with Server(copy_tokenizer(SMOLLM, tmp_path)) as server:
        assert load(server, "a", tmp_path).status_code == 404
