"""Request ids, the log of requests, and spans, sent to collectors of the tests' own."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from redshard_server import flag_values
from redshard_server.cli.arguments import Arguments, UsageError
from tests.api import fake_engine
from tests.api.command import log, serving
from tests.api.harness import MODEL, RealServer, Server, wait_for
from tests.lora.common import fine_tuned
from tests.models.common import random_model

SECRET = " hush hush"
TRACE, PARENT = "ab" * 16, "cd" * 8


def complete(http, request_id=None, headers=(), **fields):
    headers = dict(headers) | ({"x-request-id": request_id} if request_id else {})
    body = {"prompt": SECRET, "max_tokens": 3} | fields
    return http.post("/v1/completions", json=body, headers=headers)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"max_tokens": -1}])
def test_a_reply_has_the_clients_plain_id_or_a_new_one(fake_server, fields):
    given = ["order-17", None, None, "two words", "x" * 129]
    ids = [complete(fake_server.http, each, **fields).headers["x-request-id"] for each in given]
    assert ids[0] == "order-17"
    assert len(set(ids)) == len(ids)
    assert {len(each) for each in ids[1:]} == {32}


def test_the_json_log_has_one_line_for_each_request_and_none_of_its_text(folder):
    with Server(folder, "--json-output", "--swap-space", "4") as server:
        usage = complete(server.http, "fine", n=2, stream=False).json()["usage"]
        complete(server.http, "refused", model=SECRET)
        complete(server.http, "failed", seed=fake_engine.FAIL, stream=True)
        with server.send_raw(prompt=SECRET, seed=fake_engine.HANG):
            wait_for(lambda: server.metrics()["requests_running"])
        wait_for(lambda: '"abort"' in server.log)
    ignored, serving_line, *requests = map(json.loads, server.log.splitlines())
    assert "--swap-space" in ignored["message"]
    assert serving_line.keys() == {"timestamp", "level", "logger", "message"}
    assert [(r["outcome"], r.get("error_status")) for r in requests] == [
        ("length", None),
        ("rejected", 404),
        ("error", 500),
        ("abort", None),
    ]
    assert [r.get("model") for r in requests] == [MODEL, None, MODEL, MODEL]
    assert [r["request_id"] for r in requests[:3]] == ["fine", "refused", "failed"]
    fine = requests[0]
    assert (fine["choices"], fine["completion_tokens"]) == (2, usage["completion_tokens"])
    phases = [value for key, value in fine.items() if key.endswith("_seconds")]
    assert min(phases) > 0
    assert sum(phases) <= fine["seconds"] + 1e-5
    assert "hush" not in server.log


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--enable-log-requests", "request_id=a1 route=/v1/completions model=fake outcome=length"),
        ("--json-output --no-enable-log-requests", "Serving"),
    ],
)
def test_requests_are_logged_or_not_in_either_format(folder, flags, line):
    with Server(folder, *flags.split()) as server:
        complete(server.http, "a1")
    assert line in server.log.splitlines()[-1]


def test_a_request_that_is_abandoned_logs_the_phase_that_it_was_in(folder):
    seeds = {"waiting": fake_engine.STAY_QUEUED, "running": fake_engine.STAY_IN_PREFILL}
    with Server(folder, "--json-output") as server:
        for gauge, seed in seeds.items():
            with server.send_raw(prompt=SECRET, seed=seed):
                wait_for(lambda gauge=gauge: server.metrics()[f"requests_{gauge}"])
            wait_for(server.is_idle)
    lines = map(json.loads, server.log.splitlines()[1:])
    phases = ("queue", "prefill", "decode")
    passed = [[phase for phase in phases if line[f"{phase}_seconds"]] for line in lines]
    assert passed == [["queue"], ["queue", "prefill"]]


def test_the_log_names_the_adapter_that_answered(folder):
    fine_tuned(random_model("qwen2"), folder / "a", target_modules=["layers.0.self_attn.q_proj"])
    flags = ["--json-output", "--lora-modules", f"tuned={folder / 'a'}"]
    with Server(folder, *flags, adaptable={"layers.0.self_attn.q_proj": [64, 64]}) as server:
        complete(server.http, model="tuned")
    assert json.loads(server.log.splitlines()[-1])["model"] == "tuned"


def test_the_engine_logs_json_too_and_draws_no_progress_bar(folder):
    random_model("llama", vocab_size=49152).save_pretrained(folder)
    with RealServer(folder, folder, "--json-output", "--device", "cpu") as server:
        lines = list(map(json.loads, server.log.splitlines()))
    assert any(line["message"].startswith("KV cache") for line in lines)


@contextmanager
def grpc_collector(batches):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            batches.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextmanager
def http_collector(batches):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            batches.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_spans_join_the_callers_trace_and_arrive_by_the_exit(folder, collector):
    batches = []
    with collector(batches) as url:
        env = {"MODEL_ID": str(folder), "HOSTNAME": "127.0.0.1", "PORT": "0", "JSON_OUTPUT": "true"}
        with serving(folder, "launch", "--otlp-endpoint", url, env=env) as http:
            complete(http, "traced", {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    assert json.loads(log(folder).splitlines()[-1])["request_id"] == "traced"
    resources = [resource for batch in batches for resource in batch.resource_spans]
    *phases, whole = (span for each in resources for span in each.scope_spans[0].spans)
    assert whole.name == "POST /v1/completions"
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, PARENT)
    attributes = {each.key: each.value for each in whole.attributes}
    assert attributes["gen_ai.request.id"].string_value == "traced"
    assert attributes["gen_ai.request.model"].string_value == str(folder)
    assert attributes["gen_ai.usage.output_tokens"].int_value == 3
    assert [span.name for span in phases] == ["admission", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in phases} == {whole.span_id}
    edges = [at for span in phases for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    edges = [whole.start_time_unix_nano, *edges, whole.end_time_unix_nano]
    assert edges == sorted(edges)
    assert "hush" not in str(batches)


def test_a_collector_that_is_down_fails_no_request_and_lets_the_server_exit(folder):
    with grpc_collector([]) as url:
        pass
    with serving(folder, "serve", folder, "--port", "0", "--otlp-traces-endpoint", url) as http:
        assert complete(http).status_code == 200


def test_tracing_is_refused_for_a_bad_url_or_without_its_extra(monkeypatch):
    with pytest.raises(UsageError, match="must be a URL"):
        Arguments(["a/b", "--otlp-traces-endpoint", "ftp://127.0.0.1"])
    monkeypatch.setattr(flag_values, "distributions", lambda name: [])
    with pytest.raises(UsageError, match="otel extra"):
        Arguments(["a/b", "--otlp-traces-endpoint", "127.0.0.1:4317"])
