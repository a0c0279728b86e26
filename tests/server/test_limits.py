"""Past a limit, the refusal names it, and the service goes on."""

import gzip
import http.client
import json
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

import grpc
import pytest

from pixrelay.protocol import groups
from tests.support.calls import (
    INFER,
    PROTOCOLS,
    channel_to,
    connect,
    grpc_refusal,
    grpc_request,
    metric,
    post_head,
    rest_request,
    send,
)
from tests.support.requests import png
from tests.support.services import running, transformer_for, wait_until
from tests.support.theatre import pictures

BODY = 1 << 20
LIMITS = (
    *("--max-body-bytes", BODY, "--max-buffered-bytes", 3 * BODY // 2),
    *("--max-pixels", 10_000, "--max-images", 3, "--read-timeout", 2),
)
PREDICT, GOOD = "/v1/models/colours:predict", pictures([[1, 2, 3]])


@pytest.fixture(scope="module")
def services(colours):
    with (
        running("predictor", "--model", colours, *LIMITS, wait_for=None) as predictor,
        transformer_for(predictor, "grpc-v2", *LIMITS) as transformer,
    ):
        yield {"predictor": predictor, "transformer": transformer}


@pytest.fixture(params=["predictor", "transformer"])
def strict(request, services):
    yield (service := services[request.param])
    assert send(service, "v2", "colours", GOOD).rows == [[1, 2, 3]]


def outcome(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read()).get("error", "")


def assert_names(setting, status, error):
    assert (status, setting in error) == (413, True), error


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("images", "setting"),
    [
        ([bytes(BODY + 1)], "--max-body-bytes"),
        ([png("red", (101, 100))], "--max-pixels"),
        (GOOD * 4, "--max-images"),
    ],
    ids=["body", "pixels", "images"],
)
def test_a_limit_names_its_setting(strict, protocol, images, setting):
    reply = send(strict, protocol, "colours", images)
    assert_names(setting, reply.status, reply.error)


def test_a_request_at_every_limit_is_served(strict):
    path, body = rest_request("v1", "colours", [png("red", (100, 100))] * 3)
    assert strict.http.post(path, content=body.ljust(BODY)).status_code == 200


@pytest.mark.parametrize(
    "how",
    [
        lambda: {"content": iter([bytes(BODY // 2)] * 3)},
        lambda: {
            "content": gzip.compress(bytes(9 * BODY)),
            "headers": {"content-encoding": "gzip"},
        },
    ],
    ids=["chunked", "compressed"],
)
def test_the_body_limit_sees_through_codings(strict, how):
    response = strict.http.post(PREDICT, **how())
    assert_names("--max-body-bytes", response.status_code, response.json()["error"])


def test_a_declared_length_is_refused_before_its_body(strict):
    with connect(strict) as connection:
        connection.sendall(post_head(PREDICT, 1 << 40, "Expect: 100-continue"))
        assert_names("--max-body-bytes", *outcome(connection))


def test_a_caller_that_sends_everything_before_reading_hears_the_refusal(strict):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:  # it sends Connection: close
        direct.open(strict.url + PREDICT, bytes(20 * BODY))
    assert_names("--max-body-bytes", refusal.value.code, refusal.value.read().decode())


def test_a_compressed_grpc_message_is_measured_inflated(strict):
    with channel_to(strict) as channel, pytest.raises(grpc.RpcError) as error:
        request = grpc_request("colours", [bytes(BODY + 1)])
        channel.unary_unary(INFER)(request, compression=grpc.Compression.Gzip)
    assert_names("--max-body-bytes", (reply := grpc_refusal(error.value)).status, reply.error)


def test_deep_json_and_vast_shapes_cost_nothing(strict):
    response = strict.http.post(
        PREDICT, content=b'{"instances":' + b"[" * 9999 + b"]" * 9999 + b"}"
    )
    assert_names("fixed limit of 32 levels", response.status_code, response.text)
    tensor = {"name": "input-0", "datatype": "FP32", "shape": [1 << 40, 3, 8, 8], "data": [1]}
    response = strict.http.post("/v2/models/colours/infer", json={"inputs": [tensor]})
    assert (response.status_code, str(1 << 40) in response.text) == (400, True)


@pytest.mark.parametrize(
    "start",
    [
        b"GET / HTTP/1.1\r\n",
        f"POST {PREDICT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n".encode(),
    ],
    ids=["headers", "trailers"],
)
def test_endless_headers_are_cut_off(strict, start):
    with connect(strict) as connection:
        with suppress(ConnectionError):
            connection.sendall(start + b"X-More: 1234567890\r\n" * 20_000)
        assert_names("headers over the fixed limit", *outcome(connection))


def test_a_body_is_not_counted_as_headers(strict):
    path, body = rest_request("v1", "colours", GOOD)
    request = post_head(path, BODY) + body.ljust(BODY)
    split = request.index(b"\r\n\r\n") + 2
    with connect(strict) as connection:
        connection.sendall(request[:split])
        strict.status("/v2/health/live")  # by now the first piece has been read
        connection.sendall(request[split:])
        assert outcome(connection) == (200, "")


def stalled_calls(stack, service, count):
    """gRPC calls whose message never comes."""
    channel, never = stack.enter_context(channel_to(service)), threading.Event()
    stack.callback(never.set)
    return [channel.stream_unary(INFER).future(iter(never.wait, True)) for _ in range(count)]


def test_slow_senders_are_dropped_and_hold_up_nobody(services):
    strict = services["transformer"]
    with ExitStack() as stack:
        silent, in_headers, in_body = (stack.enter_context(connect(strict)) for _ in range(3))
        in_headers.sendall(b"POST / HT")
        in_body.sendall(post_head(PREDICT, 100) + b"{")
        calls = stalled_calls(stack, strict, 16)
        for protocol in PROTOCOLS:
            assert send(strict, protocol, "colours", GOOD).status == 200
        assert silent.recv(1) == b""
        assert_names("--read-timeout", *outcome(in_headers))
        assert_names("--read-timeout", *outcome(in_body))
        refusals = [grpc_refusal(call.exception()) for call in calls]
    # Some had to make way for others before their time was up.
    assert {(r.status, "--read-timeout" in r.error) for r in refusals} == {
        (413, True),
        (429, False),
    }
    assert metric(strict, "requests_in_progress") == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_bytes_in_progress_are_bounded(strict, protocol):
    large = [GOOD[0].ljust(BODY * 5 // 8, b"\0")]

    def refusal():
        with connect(strict) as uploading:
            uploading.sendall(post_head(PREDICT, BODY) + bytes(BODY - 1))
            strict.status("/v2/health/live")
            return (reply := send(strict, protocol, "colours", large)).status == 429 and reply

    assert "--max-buffered-bytes" in wait_until(refusal, "a refusal").error
    wait_until(lambda: send(strict, protocol, "colours", large).status == 200, "released bytes")


def test_unread_replies_count_as_bytes_until_their_readers_are_dropped(tmp_path):
    (hook := tmp_path / "wide.py").write_text(
        "import numpy as np\n"
        "class Preprocess:\n"
        "    def process(self, body, state, collect):\n"
        "        size = {b'wide': 4 << 20, b'some': 60_000}.get(body, 1)\n"
        "        return np.full(size, 0.125, np.float32)\n"
    )
    limits = ("--max-buffered-bytes", BODY, "--request-timeout", 2)
    with running("predictor", "--preprocess", hook, *limits) as service:

        def wait_for(status):
            wait_until(lambda: send(service, "v1", "wide", [b"x"]).status == status, status, 30)

        def takes_room():  # a busy machine may miss the deadline, so this is tried again
            with connect(service) as reader:
                reader.sendall(post_head("/serve/wide", 4) + b"wide")
                reader.recv(1)
                was_full = send(service, "v1", "wide", [b"x"]).status == 429
                wait_for(200)
                return was_full

        wait_until(takes_room, "an unread reply to count")
        no_window = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(service.grpc_host, no_window) as channel:
            unread = channel.unary_stream(INFER)(grpc_request("wide", [b"wide"]))
            wait_for(429)
            unread.cancel()
            wait_for(200)
            small_replies = groups.encode([({}, [grpc_request("wide", [b"some"])])] * 16)
            unread = channel.unary_stream(f"/{groups.SERVICE}/Infer")(small_replies)
            wait_for(429)
            unread.cancel()
            wait_for(200)


def test_an_offer_of_http2_is_passed_over(strict):
    path, body = rest_request("v1", "colours", GOOD)
    offer = b"\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    with connect(strict) as connection:
        connection.sendall(post_head(path, len(body)).replace(b"\r\n\r\n", offer) + body)
        assert outcome(connection) == (200, "")


def test_the_body_of_an_upgrade_is_not_taken_for_a_request(strict):
    inner = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
    offer = b"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    with connect(strict) as connection:
        connection.sendall(post_head(PREDICT, len(inner)).replace(b"\r\n\r\n", offer) + inner)
        replies = connection.makefile("rb").read()
    assert replies.startswith(b"HTTP/1.1 400") and replies.count(b"HTTP/1.1 ") == 1
