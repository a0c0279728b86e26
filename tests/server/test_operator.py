"""Faults that no caller can mend get a true status, and one line in the log."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from PIL import Image

from tests.imaging.pictures import encode
from tests.support.calls import PROTOCOLS, connect, metric, samples, send
from tests.support.marks import HOPS_BY_TRANSPORT, large
from tests.support.services import HOPS, running, transformer_for, wait_until
from tests.support.theatre import pictures

pytestmark = pytest.mark.warm_starts
ROW = [1, 2, 3]
ONE = pictures([ROW])
KEY = {"x-api-key": "right"}


@pytest.fixture(scope="module")
def keyed(colours):
    with running("predictor", "--model", colours, "--api-key", "right") as service:
        yield service


@pytest.mark.parametrize("hop", HOPS_BY_TRANSPORT)
def test_keys_that_differ(keyed, hop):
    flags = "--api-key", "other", "--workers", 1
    with transformer_for(keyed, hop, *flags, wait_for="/v2/health/live") as front:
        wait_until(lambda: "the same --api-key" in front.log, "the log line")
        assert front.status("/v2/health/ready") == 503
        for protocol in PROTOCOLS:
            reply = send(front, protocol, "colours", ONE, headers={"x-api-key": "other"})
            assert (reply.status, "transformer's key" in reply.error) == (503, True)
        assert front.log.count("the same --api-key") == 1


@pytest.mark.parametrize(
    ("hop", "flags"),
    [
        (hop, flags) if hop == "grpc-v2" or not flags else large(hop, flags)
        for hop in HOPS
        for flags in ((), ("--model-name", "colours"), ("--api-key", "right"))
    ],
)
def test_a_caller_without_the_key_learns_nothing_of_the_models(keyed, hop, flags):
    with transformer_for(keyed, hop, "--workers", 1, *flags) as front:
        assert send(front, "v2", "colours", ONE, headers=KEY).rows == [ROW]  # now it is cached
        for service in (keyed, front):
            for path in ("/v2/models/colours", "/v2/models/colours/config", "/v1/models"):
                assert service.status(path) == 401
            for path in ("/v1/models/other", "/v2/models/other/ready", "/v2/models/other"):
                assert "colours" not in service.http.get(path).text
            assert "colours" not in service.http.get("/openapi.json").text
            for protocol in PROTOCOLS:
                assert send(service, protocol, "colours", [b"no image"]).status == 401
                assert "colours" not in send(service, protocol, "other", ONE).error


def test_a_forwarded_header_too_large_for_the_hop_fails_alone(keyed):
    flags = "--forward-header", "x-note", "--workers", 1
    with transformer_for(keyed, "grpc-v2", *flags) as front, ThreadPoolExecutor(4) as pool:

        def status(size):
            note = {"x-note": "é".encode() * size}  # it grows when it is made printable
            return send(front, "v2", "colours", ONE, headers=KEY | note).status

        assert list(pool.map(status, [20_000, 1, 1, 1] * 10)) == [413, 200, 200, 200] * 10


def test_a_bad_statistic_is_dropped(colours, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "class Preprocess:\n def preprocess(self, body, _, collect):\n"
        "  collect({'word': '\\ud800', '\\udc00': 1, 'size': float('nan'), 'seen': 1})\n"
        "  return body"
    )
    with running("predictor", "--model", colours, "--preprocess", hook) as service:
        assert [send(service, "v1", "colours", ONE).status for _ in range(2)] == [200, 200]
        assert metric(service, "custom_value_sum") == 2
        assert service.log.count("'word' is dropped") == 1


def test_an_async_hook_that_raises_cancelled_error(colours, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "import asyncio\nclass Preprocess:\n async def postprocess(self, *_):\n"
        "  raise asyncio.CancelledError"
    )
    with running("predictor", "--model", colours, "--preprocess", hook) as service:
        reply = send(service, "v1", "colours", ONE)
        assert (reply.status, "CancelledError" in reply.error) == (500, True)


def test_no_file_descriptor_is_left(colours):
    webp = encode(Image.new("RGB", (8, 8), "red"), "WEBP", lossless=True)
    with running("predictor", "--model", colours) as service, ExitStack() as stack:
        resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(64):
            stack.enter_context(connect(service))
        wait_until(lambda: "ulimit -n" in service.log, "the log line")
        # The client's own connection is open already.
        assert service.http.post("/serve/colours", content=webp).json()[0]["label"] == "red"
        assert service.status("/metrics") == 200
        assert service.log.count("ulimit -n") == 1


def test_several_workers_have_process_metrics(keyed):
    with transformer_for(keyed, "v2", "--workers", 2) as front:
        values = {sample.name: sample.value for sample in samples(front)}
    assert values["process_cpu_seconds_total"] > 0
    assert values["process_max_fds"] > values["process_open_fds"] > 0
    assert values["process_resident_memory_bytes"] > 0
