"""Our metrics under vLLM's and TGI's names, for the dashboards and gateways that know those."""

import time
from collections.abc import Iterable, Iterator, Mapping
from operator import add
from typing import NamedTuple

from redshard_router.api.exposition import Family, Histogram, Kind, Labels, Value


class Alias(NamedTuple):
    ours: str
    label: str = ""
    """The peer's name for our one label. Without it, the chosen series are added up."""
    values: Mapping[str, str] | None = None
    """Which series to take, by the value of our label, and the peer's value for each."""
    count_only: bool = False
    """Take how many values a histogram has observed."""


_FINISHED = {"stop": "stop", "length": "length", "abort": "abort", "error": "error"}
_SUCCEEDED = {"stop": "", "length": ""}
_FAILED = {"rejected": "validation", "error": "generation", "abort": "dropped"}
# TGI too calls a step prefill if any prompt is in it.
_METHODS = {"prefill": "prefill", "mixed": "prefill", "decode": "decode"}

ALIASES = {
    "vllm:num_requests_running": Alias("requests_running"),
    "vllm:num_requests_waiting": Alias("requests_waiting"),
    "vllm:kv_cache_usage_perc": Alias("kv_cache_usage"),
    "vllm:gpu_cache_usage_perc": Alias("kv_cache_usage"),
    "vllm:prompt_tokens_total": Alias("prompt_tokens_total"),
    "vllm:prompt_tokens_cached_total": Alias("prefix_cache_hit_tokens_total"),
    "vllm:prefix_cache_queries_total": Alias("prompt_tokens_total"),
    "vllm:prefix_cache_hits_total": Alias("prefix_cache_hit_tokens_total"),
    "vllm:generation_tokens_total": Alias("generation_tokens_total"),
    "vllm:num_preemptions_total": Alias("preemptions_total"),
    "vllm:spec_decode_num_draft_tokens_total": Alias("draft_tokens_total"),
    "vllm:spec_decode_num_accepted_tokens_total": Alias("draft_tokens_accepted_total"),
    "vllm:request_success_total": Alias("requests_total", "finished_reason", _FINISHED),
    "vllm:time_to_first_token_seconds": Alias("time_to_first_token_seconds"),
    "vllm:inter_token_latency_seconds": Alias("inter_token_seconds"),
    "vllm:time_per_output_token_seconds": Alias("inter_token_seconds"),
    "vllm:request_time_per_output_token_seconds": Alias("request_time_per_token_seconds"),
    "vllm:e2e_request_latency_seconds": Alias("request_duration_seconds"),
    "vllm:request_queue_time_seconds": Alias("request_queue_seconds"),
    "vllm:request_prefill_time_seconds": Alias("request_prefill_seconds"),
    "vllm:request_decode_time_seconds": Alias("request_decode_seconds"),
    "vllm:request_inference_time_seconds": Alias("request_inference_seconds"),
    "vllm:request_prompt_tokens": Alias("request_prompt_tokens"),
    "vllm:request_generation_tokens": Alias("request_generation_tokens"),
    "vllm:request_max_num_generation_tokens": Alias("request_generation_tokens"),
    "vllm:request_params_max_tokens": Alias("request_max_tokens"),
    "tgi_queue_size": Alias("requests_waiting"),
    "tgi_batch_current_size": Alias("requests_running"),
    "tgi_batch_max_total_tokens": Alias("kv_cache_capacity_tokens"),
    "tgi_request_count": Alias("requests_total"),
    "tgi_request_success": Alias("requests_total", values=_SUCCEEDED),
    "tgi_request_failure": Alias("requests_total", "err", _FAILED),
    "tgi_batch_inference_count": Alias("step_seconds", "method", _METHODS, count_only=True),
    "tgi_batch_inference_success": Alias("step_seconds", "method", _METHODS, count_only=True),
    "tgi_batch_inference_duration": Alias("step_seconds", "method", _METHODS),
    "tgi_batch_forward_duration": Alias("step_seconds", "method", _METHODS),
    "tgi_request_duration": Alias("request_duration_seconds"),
    "tgi_request_queue_duration": Alias("request_queue_seconds"),
    "tgi_request_inference_duration": Alias("request_inference_seconds"),
    "tgi_request_mean_time_per_token_duration": Alias("request_time_per_token_seconds"),
    "tgi_request_input_length": Alias("request_prompt_tokens"),
    "tgi_request_generated_tokens": Alias("request_generation_tokens"),
    "tgi_request_max_new_tokens": Alias("request_max_tokens"),
}


def peer_families(
    own: Mapping[str, Family], model_name: str, page_size: int, pages: int
) -> Iterator[Family]:
    engine: Labels = (("engine", "0"), ("model_name", model_name))
    for name, alias in ALIASES.items():
        yield _translate(name, alias, own[alias.ours], engine if name.startswith("vllm:") else ())
    pool = (("block_size", str(page_size)), ("engine", "0"), ("num_gpu_blocks", str(pages)))
    yield Family("vllm:cache_config_info", "gauge", "The KV pool's layout.", {pool: 1})


def adapter_family(slots: int, running: Iterable[str], waiting: Iterable[str]) -> Family:
    """A gateway reads this to send a request where its adapter is. The value is the time."""
    labels = (
        ("max_lora", str(slots)),
        ("running_lora_adapters", ",".join(sorted(running))),
        ("waiting_lora_adapters", ",".join(sorted(waiting))),
    )
    return Family("vllm:lora_requests_info", "gauge", "Adapters in use.", {labels: time.time()})


def _translate(name: str, alias: Alias, ours: Family, common: Labels) -> Family:
    series: dict[Labels, Value] = {}
    for labels, value in ours.series.items():
        theirs = common
        if alias.values is not None:
            ((_, chosen),) = labels
            if chosen not in alias.values:
                continue
            if alias.label:
                theirs += ((alias.label, alias.values[chosen]),)
        if alias.count_only and isinstance(value, Histogram):
            value = sum(value.counts)
        series[theirs] = _sum(series[theirs], value) if theirs in series else value
    kind: Kind = "counter" if alias.count_only else ours.kind
    if kind == "counter" and not name.endswith("_total"):
        kind = "untyped"  # Some parsers would add the suffix to a counter's name.
    return Family(name, kind, f"From redshard_{alias.ours}.", series)


def _sum(left: Value, right: Value) -> Value:
    if isinstance(left, Histogram) and isinstance(right, Histogram):
        both = Histogram(left.bounds)
        both.counts, both.sum = list(map(add, left.counts, right.counts)), left.sum + right.sum
        return both
    assert not isinstance(left, Histogram) and not isinstance(right, Histogram)
    return left + right
