"""The one frozen configuration, shared by the API process and the engine process."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
DeviceName = Literal["auto", "cuda", "cpu"]
AttentionName = Literal["auto", "triton", "flash"]
QuantizeName = Literal["int8", "fp8", "int4"]
PackingName = Literal["auto", "on", "off"]
CacheDtypeName = Literal["auto", "int8"]
GenerationConfigName = Literal["auto", "vllm"]

MAX_BODY_BYTES = 16 << 20
MAX_DRAFTS = 15


class StartupError(Exception):
    """The server cannot start. The message names the cause and is shown without a traceback."""


class Settings(Struct, frozen=True, kw_only=True):
    """What the command line sets. None lets the engine choose for the model and the device."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = None
    trust_remote_code: bool = False

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: tuple[str, ...] = ()
    """Requests may use any of these. Replies use the first."""
    root_path: str = ""
    shutdown_timeout: int = 30
    engine_timeout: int | None = None

    api_key: tuple[str, ...] = ()
    """Any of these admits a request. Without one, all are admitted."""
    allowed_origins: tuple[str, ...] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None

    json_output: bool = False
    enable_log_requests: bool | None = None
    """None follows `json_output`."""
    otlp_traces_endpoint: str | None = None
    otlp_service_name: str | None = None

    max_input_tokens: int | None = None
    max_concurrent_requests: int | None = None
    max_num_queued_reqs: int = 2048
    max_num_queued_tokens: int = 8_000_000
    payload_limit: int = MAX_BODY_BYTES

    chat_template: str | None = None
    """A template's text, in place of the checkpoint's. The flag has read it if given a path."""
    default_chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template. A request's own win, key by key."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: GenerationConfigName = "auto"
    """With "vllm", the checkpoint gives its EOS ids but no defaults for sampling or length."""

    device: DeviceName = "auto"
    dtype: DtypeName = "auto"
    attention_backend: AttentionName = "auto"
    enforce_eager: bool = False
    quantize: QuantizeName | None = None
    pack_weights: PackingName = "auto"
    auto_tune: bool = True
    speculate: int | None = None
    draft_model: str | None = None
    retune: bool = False
    """Has no flag. `redshard tune` sets it, to measure everything again with no limit on time."""

    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int = 1

    lora_modules: tuple[str, ...] = ()
    """Each is NAME=PATH."""
    allow_runtime_lora_updating: bool = False
    max_loras: int | None = None
    max_lora_rank: int | None = None

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.94
    kv_cache_dtype: CacheDtypeName = "auto"
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True

    def without_secrets(self) -> "Settings":
        return replace(self, api_key=(), hf_token=None)
