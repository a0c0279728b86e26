"""Callers share batches, and nothing else."""

import pytest

from tests.support.calls import PROTOCOLS, send
from tests.support.theatre import BATCH, DROP_ROW, EXIT, QUEUE, RAISE, pictures


def queue_up(theatre, pool, front, requests):
    """One at a time, so that their order in the queue is known."""
    futures, rows = [], 0
    for index, request in enumerate(requests):
        futures.append(pool.submit(send, front, PROTOCOLS[index % 3], "puppet", pictures(request)))
        theatre.wait_for_queue(rows := rows + len(request))
    return futures


def assert_shared(theatre):
    """A row's first number says which request it belongs to."""
    assert max(map(len, theatre.batches())) <= BATCH
    assert any(len({row[0] for row in batch}) > 1 for batch in theatre.batches())


def test_each_caller_in_a_batch_gets_its_own_rows(theatre, stage):
    requests = [[[n, row, 7] for row in range(1 + n % 2)] for n in range(8)]
    with theatre.held() as pool:
        futures = queue_up(theatre, pool, stage, requests)
    assert [future.result().rows for future in futures] == requests
    assert_shared(theatre)


@pytest.mark.parametrize(
    ("command", "message"),
    [(RAISE, "the model raised RuntimeError"), (DROP_ROW, "row"), (EXIT, "SystemExit")],
)
def test_a_request_that_breaks_the_model_fails_alone(theatre, command, message):
    requests = [[[command if n == 1 else n, n, 0]] for n in range(QUEUE)]
    with theatre.held() as pool:
        futures = queue_up(theatre, pool, theatre.predictor, requests)
    replies = [future.result() for future in futures]
    bad = replies.pop(1)
    assert (bad.status, bad.rows) == (500, None)
    assert message in bad.error
    assert [reply.rows for reply in replies] == requests[:1] + requests[2:]
    assert_shared(theatre)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_bad_image_is_refused_without_joining_the_queue(theatre, stage, protocol):
    with theatre.held() as pool:
        (good,) = queue_up(theatre, pool, stage, [[[1, 2, 3]]])
        bad = send(stage, protocol, "puppet", [b"<!DOCTYPE html>"])
    assert bad.status == 400
    assert "[0]: not an image" in bad.error
    assert good.result().rows == [[1, 2, 3]]
