"""Requests that share a call to the predictor share nothing else."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from pixrelay import errors
from pixrelay.client.connection import Inference, Target
from pixrelay.protocol import groups
from pixrelay_transformer.grouping import GroupingConnection
from tests.support.calls import channel_to, metric, send
from tests.support.services import transformer_for, wait_until
from tests.support.theatre import STATUS, pictures

GROUPED = f"/{groups.SERVICE}/Infer"


@contextmanager
def proxy(predictor, refusal=None):
    """Passes gRPC calls on, and counts those that ask for an inference.

    As Envoy does, it gives an id to a call that has none. `refusal` is its status for a group.
    """
    heard = Counter()

    class Relay(grpc.GenericRpcHandler):
        def service(self, details):
            def relay(request, context):
                if refusal and details.method == GROUPED:
                    context.abort(grpc.StatusCode[refusal], "not through here")
                metadata = {"x-request-id": "the proxy's", **dict(details.invocation_metadata)}
                call = channel.unary_stream(details.method)
                yield from call(request, metadata=[*metadata.items()])

            if details.method.endswith("Infer"):
                heard["groups" if details.method == GROUPED else "plain"] += 1
            return grpc.unary_stream_rpc_method_handler(relay)

    server = grpc.server(ThreadPoolExecutor(8), [Relay()])
    host = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    with channel_to(predictor) as channel:
        server.start()
        yield SimpleNamespace(host=predictor.host, grpc_host=host, heard=heard)
        server.stop(0).wait()


@asynccontextmanager
async def calling(server):
    """Gives a function that starts a request for a row's colour."""
    connection = GroupingConnection(Target.parse(server.grpc_host, None))
    await connection.read_extensions({})

    async def infer(row, timeout=60, headers=None, **fields):
        tensor = np.ones((1, 1, 8, 8), np.float32) * np.float32(row).reshape(1, -1, 1, 1)
        sent = Inference("puppet", {"x": tensor}, headers or {}, **fields)
        (rows,) = (await connection.infer(sent, timeout)).values()
        return rows[0].tolist()

    try:
        yield lambda *args, **options: asyncio.create_task(infer(*args, **options))
    finally:
        await connection.close()


def together(server, *requests):
    async def scenario():
        async with calling(server) as start:
            tasks = [start(row, **options) for row, options in requests]
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(scenario())


def test_each_request_has_its_own_answer_error_id_and_count(theatre):
    before = metric(theatre.predictor, "requests_total", protocol="grpc-v2")
    with proxy(theatre.predictor) as server:
        first, stale, misshapen, failed, unknown, last = together(
            server,
            ([1, 2, 3], {"headers": {"x-request-id": "first of six"}}),
            ([4, 5, 6], {"fingerprint": "another"}),
            ([7, 8], {"headers": {"x-request-id": "third of six"}}),
            ([STATUS, 4, 13], {}),
            ([1, 1, 1], {"version": "9"}),
            ([9, 8, 7], {}),
        )
    assert server.heard == {"groups": 1}
    assert (first, last) == ([1, 2, 3], [9, 8, 7])
    assert type(stale) is errors.StaleModelError
    assert type(misshapen) is errors.BadInputError
    assert "got FP32 [1, 2, 8, 8]" in str(misshapen)
    assert (type(failed), str(failed)) == (errors.LimitError, "as the model wished")
    assert type(unknown) is errors.NotFoundError
    assert metric(theatre.predictor, "requests_total", protocol="grpc-v2") == before + 6
    lines = [json.loads(line) for line in theatre.predictor.log.splitlines() if "of six" in line]
    statuses = {line["request_id"]: line["status"] for line in lines}
    assert statuses == {"first of six": 200, "third of six": 400}


def test_a_request_leaves_its_group_by_its_own_deadline_or_caller(theatre):
    async def scenario():
        async with calling(theatre.predictor) as start:
            with theatre.held():
                kept, late, left = start([1] * 3), start([2] * 3, 0.2), start([3] * 3)
                with pytest.raises(errors.DeadlineError):
                    await late
                await asyncio.to_thread(theatre.wait_for_queue, 2)
                left.cancel()
                await asyncio.to_thread(theatre.wait_for_queue, 1)
                all_leave = [start([4] * 3), start([5] * 3)]
                await asyncio.to_thread(theatre.wait_for_queue, 3)
                for task in all_leave:
                    task.cancel()
                await asyncio.to_thread(theatre.wait_for_queue, 1)
            return await kept

    assert asyncio.run(scenario()) == [1] * 3
    assert [row for row in theatre.seen() if row[0] < 200] == [[1] * 3]
    wait_until(lambda: metric(theatre.predictor, "requests_in_progress") == 0, "no request left")


def test_a_lone_request_and_other_credentials_make_plain_calls(theatre):
    rows = [[n] * 3 for n in range(3)]
    tokens = [{"headers": {"authorization": f"Bearer {token}"}} for token in "aba"]
    with proxy(theatre.predictor) as server:
        assert together(server, ([7] * 3, {})) == [[7] * 3]
        assert server.heard == {"plain": 1}
        assert together(server, *zip(rows, tokens, strict=True)) == rows
        assert server.heard == {"plain": 2, "groups": 1}


@pytest.mark.parametrize("refusal", ["UNIMPLEMENTED", "PERMISSION_DENIED"])
def test_a_refused_group_is_sent_as_plain_calls_and_not_tried_again(theatre, refusal):
    async def scenario():
        async with calling(server) as start:
            for _ in range(2):
                assert await asyncio.gather(start([1] * 3), start([2] * 3)) == [[1] * 3, [2] * 3]

    with proxy(theatre.predictor, refusal) as server:
        asyncio.run(scenario())
    assert server.heard == {"groups": 1, "plain": 4}


def test_the_requests_of_a_group_that_was_cut_off_are_retried_as_plain_calls(theatre):
    async def scenario():
        async with calling(server) as start:
            lost = await asyncio.gather(start([1] * 3), start([2] * 3), return_exceptions=True)
            assert [*map(type, lost)] == [errors.UnreachableError] * 2
            assert await asyncio.gather(start([1] * 3), start([2] * 3)) == [[1] * 3, [2] * 3]

    with proxy(theatre.predictor, "CANCELLED") as server:
        asyncio.run(scenario())
    assert server.heard == {"groups": 1, "plain": 2}


def test_callers_may_leave_at_any_moment_and_groups_go_on(theatre):
    async def scenario():
        async with calling(server) as start:
            for turns in range(6):
                for leaving in (1, 2):
                    tasks = [start([1] * 3), start([2] * 3)]
                    for _ in range(turns):
                        await asyncio.sleep(0)
                    left = [task for task in tasks[:leaving] if task.cancel()]
                    await asyncio.wait(tasks)
                    assert all(task.cancelled() for task in left)
                    assert leaving == 2 or tasks[1].result() == [2] * 3
            await asyncio.gather(start([1] * 3), start([2] * 3))

    with proxy(theatre.predictor) as server:
        asyncio.run(scenario())
    assert server.heard["plain"] == 1  # the one that was left alone before it had joined


def test_a_transformer_sends_groups_under_load(theatre):
    rows = [[n, 0, 1] for n in range(8)]

    def has_grouped():
        replies = pool.map(lambda row: send(front, "v1", "puppet", pictures([row])), rows)
        assert [reply.rows for reply in replies] == [[row] for row in rows]
        return server.heard["groups"]

    with (
        proxy(theatre.predictor) as server,
        transformer_for(server, "grpc-v2") as front,
        ThreadPoolExecutor(8) as pool,
    ):
        wait_until(has_grouped, "a group")


def framed(head, body=b""):
    text = json.dumps(head).encode()
    text += b" " * (-(4 + len(text)) % 8)
    return len(text).to_bytes(4, "little") + text + body


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"", "INVALID_ARGUMENT"),
        (framed([]), "INVALID_ARGUMENT"),
        (framed([[16, {}]], bytes(8)), "INVALID_ARGUMENT"),
        (framed([[-8, {}], [16, {}]], bytes(8)), "INVALID_ARGUMENT"),
        (framed([[8, {"x-request-id": 1}]], bytes(8)), "INVALID_ARGUMENT"),
        (framed([[0, {}]] * 65), "OUT_OF_RANGE"),
        (b"\xff" * 8, "OUT_OF_RANGE"),
    ],
    ids=range(7),
)
def test_a_malformed_group_is_refused(theatre, message, code):
    with channel_to(theatre.predictor) as channel, pytest.raises(grpc.RpcError) as refusal:
        list(channel.unary_stream(GROUPED)(message))
    assert refusal.value.code().name == code
    assert "group" in refusal.value.details()
    wait_until(lambda: metric(theatre.predictor, "requests_in_progress") == 0, "no request left")
