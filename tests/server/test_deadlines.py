"""Work that nobody waits for never reaches the model."""

import pytest

from tests.support.calls import PROTOCOLS, metric, pending, send
from tests.support.services import transformer_for, wait_until
from tests.support.theatre import pictures

LATE, TIMELY = [9, 9, 9], [1, 2, 3]


def assert_dropped(theatre, front):
    assert send(front, "v1", "puppet", pictures([TIMELY])).rows == [TIMELY]
    assert LATE not in theatre.seen()
    for service in (front, theatre.predictor):
        wait_until(lambda s=service: metric(s, "requests_in_progress") == 0, "released slots")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_deadline_gives_504_and_drops_the_work(theatre, stage, protocol):
    with theatre.held():
        assert send(stage, protocol, "puppet", pictures([LATE]), deadline=0.2).status == 504
        theatre.wait_for_queue(0)
    assert_dropped(theatre, stage)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_hanging_up_drops_the_work(theatre, stage, protocol):
    before = metric(stage, "requests_total", status=499)
    with theatre.held():
        with pending(stage, protocol, "puppet", pictures([LATE])):
            theatre.wait_for_queue(1)
        theatre.wait_for_queue(0)
    assert_dropped(theatre, stage)
    assert metric(stage, "requests_total", status=499) == before + 1


def test_tritons_timeout_parameter_is_a_deadline(theatre, stage):
    tensor = {"name": "input-0", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": [9] * 192}
    body = {"inputs": [tensor], "parameters": {"timeout": 100_000}}
    with theatre.held():
        assert stage.http.post("/v2/models/puppet/infer", json=body).status_code == 504
        theatre.wait_for_queue(0)
    assert_dropped(theatre, stage)


def test_a_caller_cannot_lengthen_the_deadline(theatre):
    with (
        transformer_for(theatre.predictor, "v1", "--request-timeout", 0.2) as front,
        theatre.held(),
    ):
        for protocol in PROTOCOLS:
            reply = send(front, protocol, "puppet", pictures([LATE]), deadline=80)
            assert (reply.status, "within 80" in reply.error) == (504, False)
        theatre.wait_for_queue(0)


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_deadline_that_is_no_number_is_bad_input(theatre, text):
    headers = {"x-request-timeout": text}
    reply = send(theatre.predictor, "v1", "puppet", pictures([LATE]), headers=headers)
    assert (reply.status, "x-request-timeout" in reply.error) == (400, True)
