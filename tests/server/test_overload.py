"""Work and bytes in progress are bounded. The rest is refused, and large requests go in parts."""

import asyncio
import json
from functools import partial
from urllib.request import urlopen

import numpy as np
import pytest

from pixrelay.serving.admission import Admission
from pixrelay.settings import BUFFERED_BYTES, ServerSettings
from tests.support.calls import PROTOCOLS, metric, rest_request, send
from tests.support.requests import v2_grpc
from tests.support.services import running, transformer_for, wait_until
from tests.support.theatre import BATCH, QUEUE, pictures

ONE = pictures([[1, 2, 3]])
MANY = [[n, 255 - n, n % 7] for n in range(5 * QUEUE + 1)]


def fill_queue(theatre, pool):
    futures = [pool.submit(send, theatre.predictor, "v1", "puppet", ONE) for _ in range(QUEUE)]
    theatre.wait_for_queue(QUEUE)
    return futures


def test_a_full_queue_refuses_on_every_protocol_while_probes_answer(theatre, stage):
    with theatre.held() as pool:
        queued = fill_queue(theatre, pool)
        for protocol in PROTOCOLS:
            for images in (ONE, pictures(MANY)):
                reply = send(stage, protocol, "puppet", images)
                assert (reply.status, "queue" in reply.error) == (429, True)
                assert protocol == "grpc" or reply.headers["retry-after"] == "1"
        for path in ("/v2/health/live", "/v2/health/ready", "/v1/models/puppet", "/metrics"):
            assert stage.status(path) == 200
    assert {future.result().status for future in queued} == {200}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_refusal_comes_before_decoding(theatre, protocol):
    with theatre.held() as pool:
        fill_queue(theatre, pool)
        assert send(theatre.predictor, protocol, "puppet", [b"no image"]).status == 429


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_more_images_than_the_queue_holds_are_served_in_parts(theatre, stage, protocol):
    assert send(stage, protocol, "puppet", pictures(MANY)).rows == MANY
    assert max(map(len, theatre.batches())) <= BATCH
    assert sorted(theatre.seen()) == MANY


def test_more_tensors_than_the_queue_holds_are_served_in_parts(theatre, stage):
    tensors = np.array(MANY, np.float32)[:, :, None, None] * np.ones((8, 8), np.float32)
    assert v2_grpc(stage, "puppet", tensors).tolist() == MANY
    assert max(map(len, theatre.batches())) <= BATCH


def test_a_request_that_is_partly_in_waits_for_room(theatre):
    with theatre.held() as pool:
        for _ in range(QUEUE - BATCH):
            pool.submit(send, theatre.predictor, "v1", "puppet", ONE)
        theatre.wait_for_queue(QUEUE - BATCH)
        large = pool.submit(send, theatre.predictor, "v1", "puppet", pictures(MANY))
        theatre.wait_for_queue(QUEUE)
    assert large.result().rows == MANY


def test_a_request_is_never_refused_for_its_own_parts(colours):
    tight = ("--model", colours, "--max-queue-size", 1, "--max-batch-size", 2)
    with running("predictor", *tight) as predictor:
        for _ in range(10):
            assert send(predictor, "v2", "colours", pictures(MANY[:6])).rows == MANY[:6]


def test_a_transformer_bounds_its_own_requests(theatre):
    with (
        transformer_for(theatre.predictor, "v2", "--max-concurrent-requests", 2) as transformer,
        theatre.held() as pool,
    ):
        for protocol in ("v1", "grpc"):
            pool.submit(send, transformer, protocol, "puppet", ONE)
        theatre.wait_for_queue(2)
        assert metric(transformer, "requests_in_progress") == 2
        for protocol in PROTOCOLS:
            reply = send(transformer, protocol, "puppet", [b"no image"])
            assert (reply.status, "--max-concurrent-requests" in reply.error) == (429, True)


@pytest.mark.parametrize("protocol", ["v1", "v2"])
def test_a_queued_request_holds_its_tensors_and_not_their_json(theatre, protocol):
    row = np.ones((1, 3, 8, 8)).tolist()
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": row}
    path, _ = rest_request(protocol, "puppet", ONE)
    document = {"instances": row} if protocol == "v1" else {"inputs": [tensor]}
    body = json.dumps(document).encode().ljust(BUFFERED_BYTES // 3 - 1)
    with theatre.held() as pool:
        futures = []
        for queued in range(1, 5):
            futures.append(pool.submit(urlopen, theatre.predictor.url + path, body))
            theatre.wait_for_queue(queued)
    assert {future.result().status for future in futures} == {200}


def test_a_burst_of_refusals_is_prompt_and_a_flood_is_paced():
    async def left_waiting(admission, refusals):
        tasks = [asyncio.create_task(admission.pace_refusal()) for _ in range(refusals)]
        await asyncio.sleep(0)
        return sum(not task.done() for task in tasks)

    async def flood():
        admission = Admission(ServerSettings())
        return [await left_waiting(admission, refusals) for refusals in (256, 2000)]

    assert asyncio.run(flood()) == [0, 512]


def test_a_hook_runs_once_for_each_image_that_waits_for_room(theatre, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "class Preprocess:\n def preprocess(self, body, _, collect):\n"
        "  collect({'seen': 1})\n  return body"
    )
    with transformer_for(theatre.predictor, "v2", "--preprocess", hook) as front:
        with theatre.held() as pool:
            for _ in range(QUEUE - 1):
                pool.submit(send, theatre.predictor, "v1", "puppet", ONE)
            theatre.wait_for_queue(QUEUE - 1)
            assert send(front, "v2", "puppet", [b"no image"]).status == 400  # it has the metadata
            before = metric(theatre.predictor, "requests_total", status=429)
            large = pool.submit(send, front, "v2", "puppet", pictures(MANY[:6]))
            refusals = partial(metric, theatre.predictor, "requests_total", status=429)
            wait_until(lambda: refusals() > before + 6, "parts to be sent again")
        assert large.result().rows == MANY[:6]
        assert metric(front, "custom_value_count") == 1 + 6


def test_the_time_that_rows_wait_is_counted_even_if_they_give_up(theatre):
    before = metric(theatre.predictor, "row_wait_seconds_total")
    with theatre.held():
        assert send(theatre.predictor, "v2", "puppet", ONE * 3, deadline=2).status == 504
        theatre.wait_for_queue(0)
        assert 3 < metric(theatre.predictor, "row_wait_seconds_total") - before < 12
