"""Metrics, timings, request ids, logs and traces."""

import json
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pixrelay.process import logs
from tests.support.calls import PROTOCOLS, metric, samples, send
from tests.support.services import every_front, running, wait_until
from tests.support.theatre import pictures

IMAGES = pictures([[1, 2, 3]])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_request_is_counted_timed_and_logged(theatre, stage, protocol):
    is_predictor = stage is theatre.predictor
    stages = {"parse", "preprocess", *(("queue", "infer") if is_predictor else ("predictor",))}
    label = "grpc-v2" if protocol == "grpc" else protocol

    def counts():
        return [
            metric(stage, "requests_total", model="puppet", protocol=label, status=200),
            metric(stage, "requests_total", model="puppet", protocol=label, status=400),
            metric(stage, "request_seconds_count", model="puppet"),
            metric(theatre.predictor, "batch_rows_sum", model="puppet"),
            *(metric(stage, "stage_seconds_count", stage=name) for name in sorted(stages)),
        ]

    before = counts()
    good, bad = (send(stage, protocol, "puppet", images) for images in (IMAGES, [b"no image"]))
    assert counts() == [count + 1 for count in before]

    timings = dict(re.findall(r"(\w+);dur=([\d.]+)", good.headers["server-timing"]))
    assert timings.keys() == {*stages, "total"}
    assert max(timings.values(), key=float) == timings["total"]

    def logged(service, reply):
        lines = (line for line in service.log.splitlines() if reply.headers["x-request-id"] in line)
        return [(entry["status"], entry["model"]) for entry in map(json.loads, lines)]

    assert logged(stage, good) == logged(theatre.predictor, good) == [(200, "puppet")]
    assert logged(stage, bad) == [(400, "puppet")]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_callers_id_is_kept_if_it_is_plain(stage, protocol):
    for given, kept in (('order "17"', True), ("x" * 129, False)):
        reply = send(stage, protocol, "puppet", IMAGES, headers={"x-request-id": given})
        assert (reply.status, reply.headers["x-request-id"] == given) == (200, kept)


def test_callers_cannot_add_series(stage):
    def series_after(names):
        for name in names:
            for protocol in PROTOCOLS:
                assert send(stage, protocol, name, IMAGES).status == 404
            stage.http.get(f"/{name}")
        return {(s.name, *s.labels.values()) for s in samples(stage) if "pixrelay" in s.name}

    assert series_after(["a"]) == series_after(["b", "c"])


def test_every_json_log_line_is_an_object(theatre):
    for front in theatre.fronts.values():
        assert front.log
        for line in front.log.splitlines():
            assert json.loads(line).keys() >= {"time", "level", "service", "message"}


def test_a_text_log_line_cannot_be_forged():
    record = logging.makeLogRecord({"msg": "a\nb\x1b[2J\u2028", "levelname": "INFO", "model": "\r"})
    line = logs._Formatter("predictor", as_json=False).format(record)
    assert line.endswith(r" info predictor: a\nb\x1b[2J\u2028 model='\r'")


@pytest.fixture
def collector():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                about = {each.key: each.value.string_value for each in group.resource.attributes}
                spans = (span for scope in group.scope_spans for span in scope.spans)
                server.spans += [(about["service.name"], span) for span in spans]
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_one_trace_spans_the_hop(colours, collector):
    flags = ("--otlp-endpoint", f"http://127.0.0.1:{collector.server_port}")
    traces = [bytes([n]) * 16 for n in (1, 2, 3)]
    with (
        running("predictor", "--model", colours, *flags, wait_for=None) as predictor,
        every_front(predictor, *flags) as fronts,
    ):
        for trace, protocol, hop in zip(traces, PROTOCOLS, ("grpc-v2", "v1", "v2"), strict=True):
            headers = {"traceparent": f"00-{trace.hex()}-{'ab' * 8}-01"}
            assert send(fronts[hop], protocol, "colours", IMAGES, headers=headers).status == 200
    # Stopping sends what is left.
    wait_until(lambda: collector.spans, "spans")
    for trace in traces:
        spans = [(service, span) for service, span in collector.spans if span.trace_id == trace]

        def under(parent, spans=spans):
            return {(who, s.name): s.span_id for who, s in spans if s.parent_span_id == parent}

        outer = under(under(b"\xab" * 8)["pixrelay-transformer", "infer"])
        assert ("pixrelay-transformer", "preprocess") in outer
        assert ("pixrelay-predictor", "queue") in under(outer["pixrelay-predictor", "infer"])
