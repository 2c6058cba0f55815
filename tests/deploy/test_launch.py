"""The image's entry point, given what TGI's and vLLM's containers are given."""

import re

import pytest

from deploy.environment import PROJECT
from redshard_router.settings import Settings
from redshard_server.cli import container
from redshard_server.cli.arguments import UsageError
from tests.api.command import log, serving, start
from tests.text.checkpoints import SMOLLM, copy_tokenizer

TGI = {"model": "a/b", "host": "0.0.0.0", "port": 80}
VLLM = {"model": "a/b", "host": "0.0.0.0"}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "DATA", tmp_path)
    monkeypatch.setattr(container, "HEALTH_URL", tmp_path / "health-url")
    return tmp_path


def launch(words="", **variables):
    return container.container_settings(words.split(), variables)


@pytest.mark.parametrize(
    "words",
    [
        "a/b",
        "--model a/b --data_parallel_size 1",
        "serve a/b",
        "vllm serve a/b",
        "python3 -m vllm.entrypoints.openai.api_server --model a/b",
    ],
)
def test_vllms_arguments_get_its_port_and_read_none_of_tgis_variables(words):
    assert launch(words, PORT="80", MODEL_ID="c/d", NUM_SHARD="2") == Settings(**VLLM)


def test_tgis_key_beside_vllms_arguments_gets_a_warning(caplog):
    assert launch("a/b", API_KEY="hush").api_key == ()
    assert "Set VLLM_API_KEY" in caplog.text
    assert "hush" not in caplog.text


def test_tgis_flags_and_its_variables_mean_the_same():
    given = {
        "model-id": "a/b",
        "revision": "v1",
        "dtype": "float16",
        "num-shard": "2",
        "sharded": "true",
        "quantize": "eetq",
        "lora-adapters": "c/d,e=/f",
        "hostname": "::",
        "port": "3000",
        "api-key": "k",
        "cors-allow-origin": "http://a",
        "huggingface-hub-cache": "/models",
        "max-input-length": "1000",
        "max-total-tokens": "2000",
        "max-batch-prefill-tokens": "4000",
        "max-batch-size": "8",
        "max-concurrent-requests": "64",
        "payload-limit": "500",
        "cuda-memory-fraction": "0.5",
        "cuda-graphs": "0",
        "graceful-termination-timeout": "5",
        "waiting-served-ratio": "1.2",
        "otlp-endpoint": "grpc://127.0.0.1:4317/",
        "otlp-service-name": "chat",
    }
    expected = Settings(
        model="a/b",
        revision="v1",
        dtype="float16",
        tensor_parallel_size=2,
        quantize="int8",
        lora_modules=("c/d=c/d", "e=/f"),
        host="::",
        port=3000,
        api_key=("k",),
        allowed_origins=("http://a",),
        download_dir="/models",
        max_input_tokens=1000,
        max_model_len=2000,
        max_num_batched_tokens=4000,
        max_num_seqs=8,
        max_concurrent_requests=64,
        payload_limit=500,
        gpu_memory_utilization=0.5,
        enforce_eager=True,
        shutdown_timeout=5,
        otlp_traces_endpoint="http://127.0.0.1:4317",
        otlp_service_name="chat",
    )
    assert launch(" ".join(f"--{name} {value}" for name, value in given.items())) == expected
    assert launch(**{name.upper().replace("-", "_"): v for name, v in given.items()}) == expected


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("--env", {"HOSTNAME": "3f2a9c1b", "QUANTIZE": "", "NGROK": "false"}, {}),
        ("text-generation-launcher -p 81", {"PORT": "82"}, {"port": 81}),
        ("--port 81", {"PORT": "tcp://a:1"}, {"port": 81}),
        ("--num-shard 1", {"NUM_SHARD": "2"}, {"tensor_parallel_size": 1}),
        ("--lora-adapters c=/d", {"LORA_ADAPTERS": "e/f"}, {"lora_modules": ("c=/d",)}),
        ("", {"TRUST_REMOTE_CODE": "true", "QUANTIZE": "awq"}, {"trust_remote_code": True}),
        ("--model-id c/d", {}, {"model": "c/d"}),
        ("", {"PREFIX_CACHING": "0"}, {"enable_prefix_caching": False}),
        ("", {"HF_API_TOKEN": "t"}, {"hf_token": "t"}),
    ],
)
def test_tgis_defaults_and_precedence(words, variables, expected):
    assert launch(words, MODEL_ID="a/b", **variables) == Settings(**TGI | expected)


@pytest.mark.parametrize(
    "variable", ["QUANTIZE=int3", "NUM_SHARD=0", "API_KEY=", "ROPE_FACTOR=2", "PORT=http"]
)
def test_a_bad_or_unsupported_variable_is_refused_by_name(variable):
    name, value = variable.split("=")
    with pytest.raises(UsageError, match=f"^{name}"):
        launch(MODEL_ID="a/b", **{name: value})


def test_each_peers_cache_is_found_where_it_left_it(data):
    def caches(words, **variables):
        folder = container.container_settings(words.split(), variables).download_dir
        return folder, variables.get("HF_HOME"), variables["TRITON_CACHE_DIR"]

    triton = str(data / "triton")
    assert caches("a/b") == (None, None, triton)
    assert caches("--model-id a/b") == (None, str(data), triton)
    (data / "models--a--b").mkdir()
    assert caches("--model-id a/b") == (str(data), str(data), triton)
    assert caches("--model-id a/b", HF_HOME="/h", TRITON_CACHE_DIR="/t") == (None, "/h", "/t")


@pytest.mark.parametrize(
    ("words", "url"),
    [
        ("a/b", "http://127.0.0.1:8000"),
        ("--model-id a/b", "http://127.0.0.1:80"),
        ("a/b --host :: --port 8443 --ssl-certfile c.pem", "https://[::1]:8443"),
    ],
)
def test_the_health_check_is_told_the_address(words, url):
    launch(words)
    assert container.HEALTH_URL.read_text() == f"{url}/health"


def test_the_images_entry_point_serves_from_tgis_variables_alone(tmp_path):
    dockerfile = (PROJECT / "Dockerfile").read_text()
    assert not re.search(r"^CMD", dockerfile, re.MULTILINE), "it would hide MODEL_ID"
    folder = copy_tokenizer(SMOLLM, tmp_path)
    env = {"MODEL_ID": str(folder), "HOSTNAME": "127.0.0.1", "PORT": "0", "API_KEY": "k"}
    with serving(folder, "launch", env=env | {"MAX_BEST_OF": "1"}) as http:
        body = {"inputs": "one two", "parameters": {"max_new_tokens": 2}}
        assert http.post("/generate", json=body).status_code == 401
        reply = http.post("/generate", json=body, headers={"authorization": "Bearer k"})
        assert reply.json() == {"generated_text": "one two"}
    assert "no effect here: MAX_BEST_OF" in log(folder)


def test_without_a_model_it_says_how_to_name_one(tmp_path):
    assert start(tmp_path, "launch").wait(60) == 2
    (line,) = log(tmp_path).splitlines()
    assert "MODEL_ID" in line
