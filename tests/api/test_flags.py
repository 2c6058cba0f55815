import logging
import re
import shlex

import pytest

from redshard_router.settings import Settings
from redshard_server.cli.arguments import Arguments, UsageError
from redshard_server.cli.peers import TGI, VLLM
from tests.api.harness import ROOT


def parse(flags="", **variables):
    return Arguments(["a/b", *shlex.split(flags)]).settings(variables)


def test_no_flags_give_the_defaults_whatever_generic_variables_say():
    generic = {"PORT": "80", "HOSTNAME": "0.0.0.0", "DTYPE": "float16", "API_KEY": "k"}
    generic |= {"QUANTIZE": "fp8", "TRUST_REMOTE_CODE": "true"}
    assert parse(MODEL_ID="c/d", **generic) == Settings(model="a/b")


def test_every_setting_has_a_documented_flag(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    flags = {"--" + name.replace("_", "-") for name in Settings.__struct_fields__}
    flags.remove("--retune")
    for text in (capsys.readouterr().out, (ROOT / "docs/configuration.md").read_text()):
        assert flags <= set(re.findall(r"--[a-z-]+", text))


def test_every_flag_that_has_an_effect_or_is_refused_is_on_the_migration_page():
    def is_ignored(rule):
        return rule.translate.__qualname__.startswith("_ignored")

    page = set(re.findall(r"[\w-]+", (ROOT / "docs/migrating.md").read_text()))
    assert {name for name, rule in (TGI | VLLM).items() if not is_ignored(rule)} <= page


@pytest.mark.parametrize(
    "words", ["--model a/b", "--model=a/b", "-dp 1 a/b", "--port 8000 a/b", "--model-id a/b"]
)
def test_ways_to_name_the_model(words):
    assert Arguments(words.split()).settings({}) == Settings(model="a/b")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dtype bf16", {"dtype": "bfloat16"}),
        ("--dtype half", {"dtype": "float16"}),
        ("--max_model_len 32k", {"max_model_len": 32000}),
        ("--max-model-len=32K", {"max_model_len": 32768}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--served_model_name=a_b", {"served_model_name": ("a_b",)}),
        ("--served-model-name x y", {"served_model_name": ("x", "y")}),
        ("--attention-backend flash", {"attention_backend": "flash"}),
        ("-tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--sharded true --num-shard 4", {"tensor_parallel_size": 4}),
        ("--sharded false", {"tensor_parallel_size": 1}),
        ("--quantize int4", {"quantize": "int4"}),
        ("--quantize eetq", {"quantize": "int8"}),
        ("--quantize bitsandbytes-nf4", {"quantize": "int4"}),
        ("-q fp8", {"quantize": "fp8"}),
        ("--quantize compressed-tensors --quantization gptq_marlin -q AWQ", {}),
        (
            """--enable-lora --lora-modules a=/x=y '{"name": "b", "path": "c/d"}'""",
            {"lora_modules": ("a=/x=y", "b=c/d")},
        ),
        (
            "--lora-adapters 'c/d, e/f@v1,g=/h'",
            {"lora_modules": ("c/d=c/d", "e/f=e/f@v1", "g=/h")},
        ),
        ("--max-num-queued-reqs 9", {"max_num_queued_reqs": 9}),
        ("--api-key 'k1\n' k2 --api-key k3", {"api_key": ("k1", "k2", "k3")}),
        ("--allowed-origins '[\"*\"]'", {"allowed_origins": ("*",)}),
        (
            "--cors-allow-origin http://a --cors-allow-origin https://b:1,http://c",
            {"allowed_origins": ("http://a", "https://b:1", "http://c")},
        ),
        ("--chat-template '{{ a_b }}'", {"chat_template": "{{ a_b }}"}),
        (
            """--default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_spellings(flags, expected):
    assert parse(flags) == Settings(model="a/b", **expected)


def test_a_template_is_read_from_its_file(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}", encoding="utf-8-sig")
    assert parse(f"--chat-template {tmp_path}/t.jinja").chat_template == "{{ messages }}"
    (tmp_path / "t.jinja").write_text("")
    with pytest.raises(UsageError, match=r"t\.jinja is empty"):
        parse(f"--chat-template {tmp_path}/t.jinja")


def test_the_flags_key_replaces_the_variables():
    assert parse(VLLM_API_KEY="old").api_key == ("old",)
    assert parse("--api-key new", VLLM_API_KEY="old").api_key == ("new",)
    assert parse("--api-key new", VLLM_API_KEY="").api_key == ("new",)


@pytest.mark.parametrize("key", ["", "\n"])
def test_an_empty_key_does_not_leave_the_server_open(key):
    with pytest.raises(UsageError, match=r"^VLLM_API_KEY.*empty"):
        parse(VLLM_API_KEY=key)


@pytest.mark.parametrize(("value", "allowed"), [("True", True), ("1", True), ("0", False)])
def test_vllms_variable_allows_loading_adapters(value, allowed):
    assert parse(VLLM_ALLOW_RUNTIME_LORA_UPDATING=value).allow_runtime_lora_updating is allowed


def test_flags_without_an_effect_share_one_line_that_has_no_values(caplog):
    flags = """--swap_space 4 --disable-log-requests -O3 --compilation-config.mode=3 -q awq
        --cudagraph-capture-sizes 1 2 4 --no-enable-lora --attention-backend ROCM_AITER_FA
        --tokenizer a/b --ngrok-authtoken hush"""
    with caplog.at_level(logging.INFO):
        assert parse(flags) == Settings(model="a/b")
    assert caplog.messages == [
        "These have no effect here: --swap-space, --disable-log-requests, -O, "
        "--compilation-config, -q, --cudagraph-capture-sizes, --no-enable-lora, "
        "--attention-backend, --tokenizer, --ngrok-authtoken"
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--port=65536",
        "--dtype=int3",
        "--device=tpu",
        "--max-num-seqs=0",
        "--max-model-len=many",
        "--max-total-tokens=many",
        "--max-input-tokens=64 --max-model-len=64",
        "--gpu-memory-utilization=1.5",
        "--gpu-memory-utilization=nan",
        "--shutdown-timeout=-1",
        "--attention-backend=slow",
        "--api-key=",
        "--allowed-origins=https://a.example/",
        "--allowed-origins=a.example",
        "--root-path=llm",
        "--ssl-keyfile=key.pem",
        "--chat-template=absent.jinja",
        "--default-chat-template-kwargs=[]",
        "--model=c/d",
        "--block-size",
        "--block-size --port=1",
        "--never-heard-of",
        "--quantization=int3",
        "--kv-cache-dtype=int4",
        "--lora-modules a",
        "--lora-modules '{}'",
        "--lora-modules a=b a=d",
        "--lora-adapters a,,b",
        "-tp 0",
        "--num-shard all",
        "--nnodes 2",
        "--code-revision v1",
        "--rope-scaling dynamic",
        "--hf-overrides.rope_theta=1",
        "--tokenizer=c/d",
        "--load-format=dummy",
        "--ssl-cert-reqs=2",
    ],
)
def test_a_bad_or_unsupported_value_is_refused_by_name(flags):
    with pytest.raises(UsageError, match=re.match(r"[a-z-]+", flags)[0]):
        parse(flags)


@pytest.mark.parametrize(
    "flags", ["--api-keys hush", "--api-keys=hush", "--api-key hush\u00e9", "--api-key a -xhush"]
)
def test_a_refusal_does_not_quote_a_key(flags):
    with pytest.raises(UsageError) as refusal:
        parse(flags)
    assert "hush" not in str(refusal.value)
