"""A part that is stuck is noticed, and costs only those who need it."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from pixrelay.settings import MIB
from tests.support.calls import PROTOCOLS, channel_to, metric, send
from tests.support.marks import HOPS_BY_TRANSPORT, large
from tests.support.services import every_front, mib, running, transformer_for, wait_until
from tests.support.theatre import HOLD, PUPPET, pictures

ROW = [1, 2, 3]
ONE = pictures([ROW])


@pytest.fixture(scope="module")
def predictor(colours):
    with running("predictor", "--model", colours) as service:
        yield service


def lines_with(service, words):
    return [line for line in service.log.splitlines() if words in line]


@pytest.mark.parametrize(
    "method",
    [
        "def preprocess(self, body, state, collect):\n  time.sleep(600)",
        large("async def preprocess(self, body, state, collect):\n  await asyncio.sleep(600)"),
    ],
    ids=["plain", "async"],
)
@pytest.mark.large
def test_a_hook_that_hangs_on_a_transformer(predictor, tmp_path, method):
    (hook := tmp_path / "hook.py").write_text(f"import asyncio, time\nclass Preprocess:\n {method}")
    flags = "--preprocess", hook, "--hang-timeout", 1, "--workers", 1
    with transformer_for(predictor, "v2", *flags) as front, ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(send, front, "v1", "colours", ONE, deadline=5) for _ in range(4)]
        wait_until(lambda: front.status("/v2/health/live") == 503, "liveness to fail")
        (line,) = lines_with(front, "--hang-timeout")
        assert f"preprocess ({hook}:4)" in line
        assert {caller.result().status for caller in waiting} == {504}
        before, padded = mib(front), [ONE[0].ljust(10 * MIB, b"\0")]
        for _ in range(40):
            assert send(front, "grpc", "colours", padded, deadline=0.1).status == 504
        wait_until(lambda: mib(front) < before + 200, "the bodies to be freed", 10)


@pytest.mark.warm_starts
def test_a_model_that_hangs_costs_only_its_own_callers(colours, tmp_path):
    models = *PUPPET[:2], "--model", f"colours={colours}"
    flags, env = ("--max-queue-size", 4, "--hang-timeout", 600), {"PUPPET_FOLDER": tmp_path}
    with (
        running("predictor", *models, *flags, env=env, wait_for=None) as predictor,
        every_front(predictor, "--workers", 1) as fronts,
        ThreadPoolExecutor(64) as pool,
    ):
        (hold := tmp_path / "hold").touch()
        try:
            while metric(predictor, "queue_rows", model="puppet") < 4:
                pool.submit(send, predictor, "v1", "puppet", pictures([[HOLD, 0, 0]]))
            for front in fronts.values():
                for protocol in PROTOCOLS:
                    assert send(front, protocol, "puppet", ONE).status == 429
                    assert send(front, protocol, "colours", ONE).status == 200
        finally:
            hold.unlink()


@pytest.mark.large
@pytest.mark.parametrize("hop", HOPS_BY_TRANSPORT)
def test_a_frozen_predictor_is_passed_over_from_the_first_request(predictor, colours, hop):
    with running("predictor", "--model", colours) as frozen:
        both = SimpleNamespace(
            host=f"{frozen.host},{predictor.host}",
            grpc_host=f"{frozen.grpc_host},{predictor.grpc_host}",
        )
        with transformer_for(both, hop, "--workers", 1) as front, ThreadPoolExecutor(20) as pool:
            wait_until(lambda: metric(front, "predictors_ready") == 2, "both pods")
            frozen.process.send_signal(signal.SIGSTOP)
            try:
                replies = pool.map(partial(send, front, "v2", "colours", deadline=8), [ONE] * 20)
                assert [reply.rows for reply in replies] == [[ROW]] * 20
            finally:
                frozen.process.send_signal(signal.SIGCONT)


def test_an_idle_reflection_stream_does_not_hold_up_the_shutdown(colours):
    path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    never = threading.Event()

    def questions():
        yield b"\x3a\x00"  # list_services
        never.wait()

    with running("predictor", "--model", colours) as service, channel_to(service) as channel:
        try:
            answers = channel.stream_stream(path)(questions())
            assert b"GRPCInferenceService" in next(answers)
            assert service.stop() == 0  # it waits half of --request-timeout
        finally:
            never.set()
