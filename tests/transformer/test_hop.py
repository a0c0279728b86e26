"""What crosses the hop: errors one way, headers and the deadline the other."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.support.calls import PROTOCOLS, channel_to, send
from tests.support.services import HOPS, transformer_for
from tests.support.theatre import RAISE, STATUS, pictures

pytestmark = pytest.mark.warm_starts


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_kind_of_error_survives(stage, protocol):
    for status in (400, 401, 404, 413, 500, 503, 504, 429):
        reply = send(stage, protocol, "puppet", pictures([[STATUS, *divmod(status, 100)]]))
        assert (reply.status, reply.error) == (status, "as the model wished")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_unknown_model_is_404(stage, protocol):
    reply = send(stage, protocol, "muppet", pictures([[1, 2, 3]]))
    assert (reply.status, reply.error) == (404, "no model named 'muppet'; this server has puppet")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_fault_shows_no_trace_path_or_address(theatre, stage, protocol):
    reply = send(stage, protocol, "puppet", pictures([[RAISE, 0, 0]]))
    assert reply.status == 500
    assert reply.error == "the model raised RuntimeError: no file <hidden> on <hidden>"
    logged = rf'"request_id": "{reply.headers["x-request-id"]}".*Traceback.*/srv/secret/weights'
    assert re.search(logged, theatre.predictor.log)


def test_a_long_token_crosses(stage):
    headers = {"authorization": "Bearer " + "x" * 30_000}
    assert send(stage, "v1", "puppet", pictures([[1, 2, 3]]), headers=headers).status == 200


def test_the_transformer_never_loads_torch(theatre):
    def has_torch(service):
        assert send(service, "v1", "puppet", pictures([[1, 2, 3]])).status == 200
        return "libtorch" in Path(f"/proc/{service.process.pid}/maps").read_text()

    assert [name for name, front in theatre.fronts.items() if has_torch(front)] == ["predictor"]


@pytest.fixture
def tap(theatre):
    """Stands before the predictor, and notes the headers of each inference."""
    predictor, heard = theatre.predictor, []

    class Rest(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if body:
                heard.append({name.lower(): value for name, value in self.headers.items()})
            reply = predictor.http.request(
                self.command, self.path, content=body, headers=self.headers.items()
            )
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = relay

    class Grpc(grpc.GenericRpcHandler):
        def service(self, details):
            def relay(request, context):
                if details.method.endswith("Infer"):
                    left = {"x-request-timeout": context.time_remaining()}
                    heard.append(dict(details.invocation_metadata) | left)
                return channel.unary_unary(details.method)(request)

            return grpc.unary_unary_rpc_method_handler(relay)

    by_grpc = grpc.server(ThreadPoolExecutor(4), [Grpc()])
    grpc_host = f"127.0.0.1:{by_grpc.add_insecure_port('127.0.0.1:0')}"
    with ThreadingHTTPServer(("127.0.0.1", 0), Rest) as by_rest, channel_to(predictor) as channel:
        by_grpc.start()
        threading.Thread(target=by_rest.serve_forever, args=(0.05,), daemon=True).start()
        yield SimpleNamespace(
            host=f"127.0.0.1:{by_rest.server_port}", grpc_host=grpc_host, heard=heard
        )
        by_rest.shutdown()
        by_grpc.stop(0).wait()


@pytest.mark.parametrize("hop", HOPS)
def test_listed_headers_and_the_deadline_reach_the_predictor(tap, hop):
    passed = {
        "x-request-id": "order 17",
        "traceparent": f"00-{'a' * 32}-{'b' * 16}-01",
        "tracestate": "vendor=1",
        "authorization": "Bearer for-the-predictor",
        "x-tenant": "blue",
        "x-b3-traceid": "77",
    }
    kept = {"cookie": "a=b", "x-private": "1"}
    with transformer_for(tap, hop, "--forward-header", "X-Tenant,x-b3-traceid") as front:
        for protocol in PROTOCOLS:
            host = {} if protocol == "grpc" else {"host": "public.example"}
            headers = passed | kept | host
            reply = send(
                front, protocol, "puppet", pictures([[1] * 3]), headers=headers, deadline=30
            )
            assert reply.rows == [[1] * 3]  # so Content-Length was the hop's own
            heard = tap.heard.pop()
            assert passed.items() <= heard.items()
            assert not kept.keys() & heard.keys()
            assert heard.get("host", tap.host) == tap.host
            assert 0 < float(heard["x-request-timeout"]) < 31
