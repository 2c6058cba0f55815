"""A command-line flag for each field of `Settings`, spelled as vLLM spells it."""

import argparse
from typing import Any, get_args

import msgspec

from redshard_router.settings import (
    AttentionName,
    CacheDtypeName,
    DeviceName,
    DtypeName,
    GenerationConfigName,
    PackingName,
    QuantizeName,
    Settings,
)
from redshard_server import flag_values as values

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given leaves nothing in the namespace, so a variable can stand in."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(Settings)}

    def flag(name: str, meaning: str, **how: Any) -> None:
        default = defaults[name.removeprefix("--").replace("-", "_")]
        shown = "" if default in (None, (), "", msgspec.NODEFAULT) else f" (default: {default})"
        parser.add_argument(name, default=argparse.SUPPRESS, help=meaning + shown, **how)

    count = {"type": values.count, "metavar": "N"}
    switch = argparse.BooleanOptionalAction

    flag("--model", "the same as MODEL")
    flag("--revision", "a branch, tag or commit on the hub")
    flag("--download-dir", "the cache of hub models (default: the hub client's)", metavar="FOLDER")
    flag("--hf-token", "for gated models (default: HF_TOKEN)", type=values.secret, metavar="TOKEN")
    flag("--trust-remote-code", "run Python code that comes with the model", action=switch)

    flag("--host", "the address to listen on")
    flag("--port", "the port to listen on; 0 takes a free one", type=values.port)
    flag("--root-path", "a prefix that a proxy leaves on paths", type=values.url_prefix)
    flag("--served-model-name", "names in the API (default: MODEL)", nargs="+", metavar="NAME")
    flag("--shutdown-timeout", "seconds to drain after SIGTERM", type=values.seconds, metavar="S")
    flag("--engine-timeout", "seconds that one step may take", type=values.count, metavar="S")

    flag(
        "--api-key",
        "clients must send one of these (default: VLLM_API_KEY)",
        type=values.secret,
        nargs="+",
        action="extend",
        metavar="KEY",
    )
    flag(
        "--allowed-origins",
        "the web pages that may call the API, as a JSON list or between commas",
        type=values.origins,
        action="extend",
        metavar="ORIGINS",
    )
    flag("--ssl-certfile", "serve HTTPS with this PEM certificate", metavar="FILE")
    flag("--ssl-keyfile", "its key, if that is in another file", metavar="FILE")

    flag("--json-output", "log one JSON object a line", action=switch)
    flag("--enable-log-requests", "log each request (default: with JSON)", action=switch)
    flag("--otlp-traces-endpoint", "send spans there", type=values.collector, metavar="URL")
    flag("--otlp-service-name", "their service (default: redshard)", metavar="NAME")

    flag("--max-input-tokens", "the longest prompt", **count)
    flag("--max-concurrent-requests", "the most open requests; others get 429", **count)
    flag("--max-num-queued-reqs", "the most choices that wait; more get 429", **count)
    flag("--max-num-queued-tokens", "likewise, of their prompt tokens", **count)
    flag("--payload-limit", "the largest request body, in bytes", **count)

    flag("--chat-template", "a file, or the template itself", type=values.template, metavar="TEXT")
    flag("--default-chat-template-kwargs", "its variables", type=values.json_object, metavar="JSON")
    flag("--tool-call-parser", "the format of calls (default: from the template)", metavar="NAME")
    flag("--reasoning-parser", "likewise, of reasoning", metavar="NAME")
    flag(
        "--generation-config",
        "vllm ignores the model's sampling defaults",
        choices=get_args(GenerationConfigName),
    )

    flag("--device", "cuda covers ROCm too", choices=get_args(DeviceName))
    flag(
        "--dtype",
        f"of weights and activations; also {', '.join(_DTYPE_ALIASES)}",
        type=lambda name: _DTYPE_ALIASES.get(name, name),
        choices=get_args(DtypeName),
    )
    flag("--attention-backend", "the kernel for prefill", choices=get_args(AttentionName))
    flag("--enforce-eager", "capture no GPU graphs", action=switch)
    flag("--quantize", "round the weights while loading", choices=get_args(QuantizeName))
    flag(
        "--pack-weights",
        "keep a lossless 12-bit copy of bfloat16 weights, for small batches",
        choices=get_args(PackingName),
    )
    flag("--auto-tune", "time kernels at the first start on an unmeasured GPU", action=switch)

    flag("--speculate", "tokens to guess ahead; 0 is off", type=values.drafts, metavar="K")
    flag("--draft-model", "a smaller model that guesses them", metavar="MODEL")

    flag("--tensor-parallel-size", "devices that share each layer (default: to fit)", **count)
    flag("--pipeline-parallel-size", "stages that share the layers (default: to fit)", **count)
    flag("--data-parallel-size", "replicas behind the port", **count)

    flag(
        "--lora-modules",
        "adapters to serve",
        type=values.adapter,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
    )
    flag("--allow-runtime-lora-updating", "let clients load and unload adapters", action=switch)
    flag("--max-loras", "the most adapters in one batch", **count)
    flag("--max-lora-rank", "the highest rank of an adapter", **count)

    flag("--max-model-len", "the longest prompt plus reply", type=values.length, metavar="N")
    flag("--max-num-seqs", "the most requests in one batch", **count)
    flag("--max-num-batched-tokens", "the most tokens in one step", **count)
    flag("--gpu-memory-utilization", "the share to use", type=values.share, metavar="SHARE")
    flag(
        "--kv-cache-dtype",
        "int8 holds about twice the tokens, less exactly; any fp8 means the same",
        type=lambda name: "int8" if name.startswith("fp8") else name,
        choices=get_args(CacheDtypeName),
    )
    flag("--kv-cache-tokens", "the size of the KV pool (default: from free memory)", **count)
    flag("--enable-prefix-caching", "reuse the KV of prompts seen before", action=switch)
