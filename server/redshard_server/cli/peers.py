"""What becomes of TGI's and vLLM's flags and variables: one of our flags, nothing, or a refusal.

A key that starts with a dash is a flag, and any other is a variable. Each of TGI's flags is a
variable too, as `--model-id` is `MODEL_ID`. Where a flag is also ours, only its variable is listed.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Literal, NamedTuple

Arity = Literal["switch", "value", "values"]


class Rule(NamedTuple):
    translate: Callable[[str], list[str]]
    """From the value to our own arguments, or to none if it has no effect. It may refuse."""
    arity: Arity = "value"
    """A switch has the value "true", and "false" in its `--no-` form."""
    reads_empty: bool = False
    """Otherwise an empty variable counts as unset."""


def _becomes(flag: str) -> Rule:
    return Rule(lambda value: [f"{flag}={value}"])


def _ignored(names: str, arity: Arity = "value") -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(lambda _: [], arity))


def _refused(names: str, why: str, unless: str = "", arity: Arity = "value") -> dict[str, Rule]:
    """`unless` lists the values that ask for nothing."""
    harmless = ("false", "0") if arity == "switch" else unless.split()

    def translate(value: str) -> list[str]:
        if value.lower() not in harmless:
            raise ArgumentTypeError(why)
        return []

    return dict.fromkeys(names.split(), Rule(translate, arity))


def _turns(switch: str) -> Rule:
    return Rule(lambda value: [f"--{'' if value.lower() in ('1', 'true') else 'no-'}{switch}"])


def _quantises(**nearest: str) -> Rule:
    """`nearest` gives our scheme for each of theirs that rounds the weights while loading."""

    def translate(value: str) -> list[str]:
        name = value.lower().replace("-", "_")
        return [] if _STORED.fullmatch(name) else [f"--quantize={nearest.get(name, name)}"]

    return Rule(translate)


def _adapters(listed: str) -> list[str]:
    """TGI's list of ID, ID@REVISION and NAME=PATH."""
    entries = (entry.strip() for entry in listed.split(","))
    return [f"--lora-modules={e if '=' in e else e.partition('@')[0] + '=' + e}" for e in entries]


_STORED = re.compile(
    r"none|(auto_)?(awq|gptq)(_marlin)?|marlin|exl2|compressed_tensors|gguf|moe_wna16"
    r"|(gpt_oss_)?mxfp4|fbgemm_fp8|modelopt(_fp4)?|quark"
)
"""These only name a checkpoint's own format, which is read from its files."""
# An empty key is a secret that failed to arrive, and must not leave the server open.
_KEY = _becomes("--api-key")._replace(reads_empty=True)
_NODES = "start several nodes with torchrun, and put a balancer before replicas on several"
_CONFIG = "overrides are not supported; edit config.json in a copy of the model's folder"
_TOKENIZER = "only the model's own tokenizer.json is supported"
_UNSUPPORTED = "it is not supported"

TGI: dict[str, Rule] = {
    "--model-id": _becomes("--model"),
    "REVISION": _becomes("--revision"),
    "DTYPE": _becomes("--dtype"),
    "--huggingface-hub-cache": _becomes("--download-dir"),
    "HF_API_TOKEN": _becomes("--hf-token"),
    "--hostname": _becomes("--host"),
    "PORT": _becomes("--port"),
    "-p": _becomes("--port"),
    "API_KEY": _KEY,
    "--cors-allow-origin": _becomes("--allowed-origins"),
    "--graceful-termination-timeout": _becomes("--shutdown-timeout"),
    "MAX_CONCURRENT_REQUESTS": _becomes("--max-concurrent-requests"),
    "--max-input-length": _becomes("--max-input-tokens"),
    "MAX_INPUT_TOKENS": _becomes("--max-input-tokens"),
    "--max-total-tokens": _becomes("--max-model-len"),
    "PAYLOAD_LIMIT": _becomes("--payload-limit"),
    "--max-batch-prefill-tokens": _becomes("--max-num-batched-tokens"),
    "--max-batch-size": _becomes("--max-num-seqs"),
    "--cuda-memory-fraction": _becomes("--gpu-memory-utilization"),
    "--cuda-graphs": Rule(lambda sizes: ["--enforce-eager"] if sizes == "0" else []),
    "TRUST_REMOTE_CODE": _turns("trust-remote-code"),
    "--sharded": Rule(lambda on: ["--tensor-parallel-size=1"] if on.lower() == "false" else []),
    "--num-shard": _becomes("--tensor-parallel-size"),
    "--quantize": _quantises(
        eetq="int8", bitsandbytes="int8", bitsandbytes_nf4="int4", bitsandbytes_fp4="int4"
    ),
    "--lora-adapters": Rule(_adapters),
    "SPECULATE": _becomes("--speculate"),
    "KV_CACHE_DTYPE": _becomes("--kv-cache-dtype"),
    "PREFIX_CACHING": _turns("enable-prefix-caching"),
    "JSON_OUTPUT": _turns("json-output"),
    "--otlp-endpoint": _becomes("--otlp-traces-endpoint"),
    "OTLP_SERVICE_NAME": _becomes("--otlp-service-name"),
    **_ignored(
        """--max-best-of --max-stop-sequences --max-top-n-tokens --max-client-batch-size
        --max-batch-total-tokens --max-waiting-tokens --waiting-served-ratio --validation-workers
        --master-addr --master-port --shard-uds-path --watermark-gamma
        --watermark-delta --prometheus-port --usage-stats
        --ngrok-authtoken --ngrok-edge ATTENTION PREFILL_CHUNKING TGI_WIGGLE_ROOM
        ROCM_USE_FLASH_ATTN_V2_TRITON ROCM_USE_CUSTOM_PAGED_ATTN ROCM_USE_SKINNY_GEMM"""
    ),
    **_ignored(
        """--enable-prefill-logprobs --disable-grammar-support
        --disable-custom-kernels --disable-usage-stats --env -e""",
        "switch",
    ),
    **_refused("--rope-scaling --rope-factor", _CONFIG),
    **_refused("--tokenizer-config-path", "give the template with --chat-template instead"),
    **_refused("--weights-cache-override", "give that folder as the model instead"),
    **_refused("--ngrok", _UNSUPPORTED, arity="switch"),
}

VLLM: dict[str, Rule] = {
    "VLLM_API_KEY": _KEY,
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": _turns("allow-runtime-lora-updating"),
    "-tp": _becomes("--tensor-parallel-size"),
    "-pp": _becomes("--pipeline-parallel-size"),
    "-dp": _becomes("--data-parallel-size"),
    **dict.fromkeys(
        ["--quantization", "-q"],
        _quantises(bitsandbytes="int4", fp8_per_tensor="fp8", fp8_per_channel="fp8"),
    ),
    # vLLM names its kernels in capitals, and ours are in lower case.
    "--attention-backend": Rule(lambda n: [] if n.isupper() else [f"--attention-backend={n}"]),
    **_ignored(
        """--block-size --swap-space --cpu-offload-gb --kv-offloading-size --kv-cache-memory-bytes
        --num-gpu-blocks-override --num-scheduler-steps --scheduling-policy --stream-interval
        --long-prefill-token-threshold --max-num-partial-prefills
        --prefix-caching-hash-algo
        --compilation-config -cc -O --max-seq-len-to-capture --max-cudagraph-capture-size
        --speculative-config --distributed-executor-backend --api-server-count --seed
        --max-logprobs --max-cpu-loras --lora-dtype --lora-extra-vocab-size
        --structured-outputs-config --guided-decoding-backend --chat-template-content-format
        --limit-mm-per-prompt --kv-events-config --uvicorn-log-level
        --max-log-len --ssl-ca-certs"""
    ),
    **_ignored("--cudagraph-capture-sizes --cuda-graph-sizes", "values"),
    **_ignored(
        """--enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --async-scheduling
        --enable-expert-parallel --disable-custom-all-reduce --enable-prompt-tokens-details
        --disable-log-requests --disable-log-stats --disable-fastapi-docs
        --disable-uvicorn-access-log --enable-request-id-headers --enable-server-load-tracking
        --enable-sleep-mode --language-model-only --allow-credentials
        --enable-lora --fully-sharded-loras""",
        "switch",
    ),
    **_refused("--nnodes", _NODES, unless="1"),
    **_refused("--node-rank --data-parallel-rank --data-parallel-start-rank", _NODES, unless="0"),
    **_refused("--data-parallel-size-local --data-parallel-address", _NODES),
    **_refused("--headless", _NODES, arity="switch"),
    **_refused("--code-revision", "a model's code comes from --revision, as its weights do"),
    **_refused("--hf-overrides --rope-theta", _CONFIG, unless="{}"),
    **_refused("--disable-sliding-window", _CONFIG, arity="switch"),
    **_refused("--override-generation-config", "edit generation_config.json instead", unless="{}"),
    **_refused("--tokenizer --tokenizer-revision", _TOKENIZER),
    **_refused("--tokenizer-mode", _TOKENIZER, unless="auto hf slow"),
    **_refused(
        "--load-format --config-format",
        "the format is read from the model's files, which must be safetensors or GGUF",
        unless="auto hf gguf safetensors fastsafetensors runai_streamer",
    ),
    **_refused("--task --runner --convert", "models only generate", unless="auto generate none"),
    **_refused("--logprobs-mode", "only raw_logprobs is supported", unless="raw_logprobs"),
    **_refused("--ssl-cert-reqs", "client certificates are not supported", unless="0"),
    **_refused("--allowed-methods --allowed-headers", "all are allowed", unless='["*"]'),
    **_refused("--config", "give the file's settings as flags instead"),
    **_refused("--uds --middleware --kv-transfer-config --tool-parser-plugin", _UNSUPPORTED),
    **_refused("--logits-processors", _UNSUPPORTED, arity="values"),
    **_refused(
        """--skip-tokenizer-init --return-tokens-as-token-ids --enable-force-include-usage
        VLLM_BATCH_INVARIANT VLLM_USE_MODELSCOPE""",
        _UNSUPPORTED,
        arity="switch",
    ),
}
