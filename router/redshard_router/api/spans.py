"""OpenTelemetry spans, made from the journal's records. Importing this needs the `otel` extra."""

import os
import time
from collections.abc import Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from redshard_router.api.journal import Record

_EXPORT_SECONDS = 3
"""Also bounds how long a collector that is down can delay the exit."""


class Spans:
    """A span for a request, and one within it for each phase. A thread sends them in batches."""

    def __init__(self, endpoint: str, service_name: str | None) -> None:
        name = service_name or os.environ.get("OTEL_SERVICE_NAME") or "redshard"
        provider = TracerProvider(resource=Resource.create({SERVICE_NAME: name}))
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = provider.get_tracer("redshard")

    def __call__(self, record: Record, headers: Mapping[str, str]) -> None:
        end = time.time_ns()
        at = end - int(record.seconds * 1e9)
        span = self._tracer.start_span(
            f"POST {record.route}",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {
                "gen_ai.request.id": record.request_id,
                "gen_ai.request.choice.count": record.choices,
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "redshard.outcome": record.outcome,
            },
            start_time=at,
        )
        if record.model:
            span.set_attribute("gen_ai.request.model", record.model)
        if record.error_status:
            span.set_attribute("error.type", str(record.error_status))
        if record.outcome == "error":
            span.set_status(StatusCode.ERROR)
        for phase, seconds in (
            ("admission", record.admission_seconds),
            ("queue", record.queue_seconds),
            ("prefill", record.prefill_seconds),
            ("decode", record.decode_seconds),
        ):
            if seconds > 0:
                child = self._tracer.start_span(phase, set_span_in_context(span), start_time=at)
                at += int(seconds * 1e9)
                child.end(at)
        span.end(max(end, at))


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC, as TGI and vLLM use, unless the URL has the path that OTLP over HTTP uses."""
    if endpoint.endswith("/v1/traces"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    insecure = not endpoint.startswith("https://")
    return grpc.OTLPSpanExporter(endpoint, insecure, timeout=_EXPORT_SECONDS)
