"""OpenTelemetry traces: a span for each request, and one under it for each stage.

Imported only when the user names a collector.
"""

import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pixrelay.errors import StartupError
from pixrelay.serving.call import Call

_W3C = TraceContextTextMapPropagator()


class Tracing:
    def __init__(self, service: str, endpoint: str) -> None:
        if not endpoint.lower().startswith(("http://", "https://")):
            raise StartupError(f"--otlp-endpoint: expected http://HOST:PORT, got {endpoint!r}")
        named = Resource.create({"service.name": f"pixrelay-{service}"})
        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win.
        self._provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=3)))
        self._tracer = self._provider.get_tracer("pixrelay")

    def begin(self, call: Call) -> trace.Span:
        span = self._tracer.start_span("infer", _W3C.extract(call.headers), trace.SpanKind.SERVER)
        # The hop forwards traceparent, which makes the predictor's span a child of this one.
        _W3C.inject(call.headers, trace.set_span_in_context(span))
        return span

    def end(self, span: trace.Span, call: Call) -> None:
        status, _ = call.outcome
        parent = trace.set_span_in_context(span)
        epoch = time.time() - time.monotonic()
        for name, start, end in call.stages:
            stage = self._tracer.start_span(name, parent, start_time=int((epoch + start) * 1e9))
            stage.end(int((epoch + end) * 1e9))
        about = {"model": call.model, "protocol": call.protocol, "request_id": call.id}
        span.set_attributes({f"pixrelay.{name}": value for name, value in about.items()})
        span.set_attribute("pixrelay.status", status)
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
