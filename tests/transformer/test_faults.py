"""Predictors that are missing, wrongly named, added and lost."""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from pixrelay.process.ports import free_ports
from tests.support.balancer import Balancer
from tests.support.calls import PROTOCOLS, all_answered, metric, send
from tests.support.marks import HOPS_BY_TRANSPORT
from tests.support.services import HOPS, running, transformer_for, wait_until
from tests.support.theatre import QUEUE, pictures

pytestmark = pytest.mark.warm_starts
ROW = [1, 2, 3]


def at(*pods):
    """Each pod is a pair of ports."""
    http, grpc = (
        ",".join(f"127.0.0.1:{port}" for port in each) for each in zip(*pods, strict=True)
    )
    return SimpleNamespace(host=http, grpc_host=grpc)


@contextmanager
def transformers(predictors):
    with ExitStack() as stack:
        fronts = [stack.enter_context(transformer_for(predictors, h, wait_for=None)) for h in HOPS]
        for front in fronts:
            front.wait_for("/v2/health/live")
        yield fronts


def calling(fronts):
    protocols, images = ("v2", "grpc"), pictures([ROW])
    calls = [partial(send, front, p, "colours", images) for front in fronts for p in protocols]
    return all_answered(calls, [ROW])


def assert_unreachable(front):
    for protocol in PROTOCOLS:
        reply = send(front, protocol, "colours", pictures([ROW]))
        assert reply.status == 503
        assert "127.0.0.1" not in reply.error
    wait_until(lambda: front.status("/v2/health/ready") == 503, "unreadiness")
    assert front.status("/v2/health/live") == 200


def test_a_transformer_starts_first_and_outlives_its_predictor(colours):
    ports = free_ports(2)
    with transformers(at(ports)) as fronts:
        for been_ready in (503, 200):
            for front in fronts:
                assert_unreachable(front)
                assert front.status("/v2/health/ready?strict=false") == been_ready
            with running("predictor", "--model", colours, ports=ports) as predictor:
                for front in fronts:
                    front.wait_for("/v2/health/ready?strict=false")
                    front.wait_for("/v2/health/ready")
                    assert send(front, "v2", "colours", pictures([ROW])).rows == [ROW]
                predictor.process.kill()
                predictor.process.wait()


def test_pods_come_and_go_and_no_request_fails(colours):
    pods = list(zip(*[iter(free_ports(6))] * 2, strict=True))

    def pod(index):
        return running("predictor", "--model", colours, ports=pods[index], wait_for=None)

    def wait_for_traffic(predictor):
        predictor.wait_for("/v2/health/ready")
        for hop in HOPS:
            wait_until(lambda h=hop: metric(predictor, "requests_total", protocol=h) > 3, hop)

    with pod(0) as killed, pod(1) as stopped, transformers(at(*pods)) as fronts:
        for front in fronts:
            wait_until(lambda f=front: metric(f, "predictors_ready") == 2, "both pods")
        with pod(2) as added, calling(fronts):
            for predictor in (killed, stopped, added):
                wait_for_traffic(predictor)
            killed.process.kill()
            assert stopped.stop() == 0
            for front in fronts:
                wait_until(lambda f=front: metric(f, "predictors_ready") == 1, "one pod")


@pytest.mark.parametrize("hop", HOPS_BY_TRANSPORT)
def test_a_broken_connection_is_retried(theatre, hop):
    predictor = theatre.predictor
    with Balancer(predictor.grpc_port if hop == "grpc-v2" else predictor.http_port) as wire:
        hosts = SimpleNamespace(host=wire.host, grpc_host=wire.host)
        with transformer_for(hosts, hop) as front:
            with theatre.held() as pool:
                caller = pool.submit(send, front, "v1", "puppet", pictures([ROW]))
                theatre.wait_for_queue(1)
                wire.cut()
            assert (caller.result().error, caller.result().rows) == ("", [ROW])
            assert metric(front, "retries_total") >= 1


def test_a_full_pod_is_passed_over(theatre, colours):
    with (
        running("predictor", "--model", colours, "--model-name", "puppet") as spare,
        transformer_for(at(theatre.predictor.ports, spare.ports), "grpc-v2") as front,
        theatre.held() as pool,
    ):
        wait_until(lambda: metric(front, "predictors_ready") == 2, "both pods")
        for _ in range(QUEUE):
            pool.submit(send, theatre.predictor, "v1", "puppet", pictures([ROW]))
        theatre.wait_for_queue(QUEUE)
        refused = metric(theatre.predictor, "requests_total", status=429)
        for protocol in PROTOCOLS * 2:
            assert send(front, protocol, "puppet", pictures([ROW])).status == 200
        assert metric(theatre.predictor, "requests_total", status=429) > refused


@pytest.mark.parametrize("hop", HOPS_BY_TRANSPORT)
def test_the_wrong_port_gives_503_and_the_settings_to_change(theatre, hop):
    swapped = SimpleNamespace(host=theatre.predictor.grpc_host, grpc_host=theatre.predictor.host)
    with transformer_for(swapped, hop, wait_for="/v2/health/live") as front:
        assert_unreachable(front)
        wait_until(lambda: "can't reach" in front.log, "the warning")
        (line, *_) = (line for line in front.log.splitlines() if "can't reach" in line)
    assert ("--predictor-grpc-host" if hop == "grpc-v2" else "--predictor-host") in line
    assert "--predictor-protocol" in line
