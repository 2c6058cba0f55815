"""The exported text, as Prometheus's own parser reads it."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from redshard_router.api.metrics import Metrics
from redshard_router.messages import Update
from tests.api.harness import MODEL, ROOT, wait_for


def samples(text):
    """By name and the labels' values, but for the two that all of vLLM's have."""
    return {
        (s.name, *(v for k, v in s.labels.items() if k not in ("engine", "model_name"))): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


def test_the_peers_series_follow_ours():
    metrics = Metrics()
    small, large = metrics.add_replica(), metrics.add_replica()
    small.kv_tokens, small.latest = 32, Update(running=1, waiting=2, kv_usage=0.25)
    large.kv_tokens, large.latest = 128, Update(running=2, waiting=3, kv_usage=0.875)
    metrics.outcomes |= {"stop": 1, "length": 2, "abort": 4, "error": 8, "rejected": 16}
    for step in (("prefill", 0.5), ("mixed", 0.25), ("decode", 0.01)):
        metrics.record(Update(step=step))
    expected = {
        ("redshard_replica_requests", "1"): 5,
        ("vllm:num_requests_running",): 3,
        ("vllm:num_requests_waiting",): 5,
        ("vllm:kv_cache_usage_perc",): 0.75,
        ("vllm:cache_config_info", "16", "10"): 1,
        ("vllm:request_success_total", "length"): 2,
        ("tgi_queue_size",): 5,
        ("tgi_request_count",): 31,
        ("tgi_request_success",): 3,
        ("tgi_request_failure", "dropped"): 4,
        ("tgi_request_failure", "validation"): 16,
        ("tgi_batch_inference_count", "prefill"): 2,
        ("tgi_batch_inference_duration_sum", "prefill"): 0.75,
        ("tgi_batch_inference_duration_bucket", "prefill", "0.3"): 1,
        ("tgi_batch_inference_duration_bucket", "prefill", "+Inf"): 2,
        ("tgi_batch_inference_duration_count", "decode"): 1,
    }
    found = samples(metrics.render("m", 16).decode())
    assert {key: found[key] for key in expected} == expected
    assert ("vllm:request_success_total", "rejected") not in found
    assert samples(metrics.render("m", 16).decode()) == found, "a scrape changes nothing"


def test_any_model_name_survives_as_a_label():
    name = 'C:\\new "100%d" {é}\nmodel'
    families = text_string_to_metric_families(Metrics().render(name, 16).decode())
    assert {s.labels.get("model_name") for f in families for s in f.samples} == {name, None}


def test_a_request_shows_under_the_peers_names(fake_server):
    wait_for(fake_server.is_idle)
    before = samples(fake_server.http.get("/metrics").text)
    fake_server.http.post("/v1/completions", json={"prompt": " one two", "max_tokens": 5})
    text = fake_server.http.get("/metrics").text
    change = {key[0]: value - before[key] for key, value in samples(text).items()}
    assert f'vllm:num_requests_waiting{{engine="0",model_name="{MODEL}"}} 0.0\n' in text
    assert change["tgi_request_input_length_sum"] == change["vllm:prompt_tokens_total"] == 2
    assert change["vllm:request_generation_tokens_sum"] == 5
    assert change["tgi_request_max_new_tokens_sum"] == 5
    prefill, decode = (change[f"vllm:request_{p}_time_seconds_sum"] for p in ("prefill", "decode"))
    assert change["tgi_request_inference_duration_sum"] == pytest.approx(prefill + decode)
    assert change["tgi_request_mean_time_per_token_duration_sum"] == pytest.approx(decode / 4)


def test_every_series_is_documented():
    names = re.findall(r"# TYPE (?:redshard_|vllm:|tgi_)(\w+)", Metrics().render("m", 16).decode())
    assert names
    assert set(names) <= set(re.findall(r"`(\w+)[`{]", (ROOT / "docs/metrics.md").read_text()))
