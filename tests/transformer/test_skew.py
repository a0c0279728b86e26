"""No answer is made with one version's recipe or labels and another's weights."""

from contextlib import ExitStack
from itertools import cycle, permutations
from types import SimpleNamespace

import pytest

from tests.support.balancer import Balancer
from tests.support.calls import metric, send
from tests.support.colours import PRIMARIES, write_colours
from tests.support.marks import large
from tests.support.services import HOPS, running, transformer_for, wait_until
from tests.support.theatre import pictures

pytestmark = pytest.mark.warm_starts
VERSIONS = {"old": {}, "recipe": {"channels": "BGR"}, "labels": {"order": (1, 2, 0)}}


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    models = tmp_path_factory.mktemp("versions")
    with ExitStack() as stack:
        pods = {
            name: stack.enter_context(
                running("predictor", "--model", write_colours(models / name, **how), wait_for=None)
            )
            for name, how in VERSIONS.items()
        }
        for pod in pods.values():
            pod.wait_for("/v2/health/ready")
        yield pods


def port_of(pod, hop):
    return pod.grpc_port if hop == "grpc-v2" else pod.http_port


def assert_right(front, images=3):
    names = [name for name, _ in zip(cycle(PRIMARIES), range(images))]
    reply = send(front, "v1", "colours", pictures(PRIMARIES[name] for name in names))
    assert reply.status == 200, reply.error
    assert [top["label"] for top, *_ in reply.rows] == names


def answered(pod):
    return metric(pod, "requests_total", status=200)


@pytest.mark.parametrize("hop", HOPS)
def test_versions_behind_one_address(pods, hop):
    with (
        Balancer(port_of(pods["old"], hop)) as address,
        transformer_for(SimpleNamespace(host=address.host, grpc_host=address.host), hop) as front,
    ):
        stale = sum(metric(pod, "requests_total", status=412) for pod in pods.values())
        for pair in permutations(pods.values(), 2):
            for pod in pair:
                address.ports = [port_of(pod, hop)]
                address.cut()
                before = answered(pod)
                wait_until(lambda: front.status("/v2/models/colours") == 200, "a connection")
                assert_right(front)
                assert answered(pod) > before
        assert sum(metric(pod, "requests_total", status=412) for pod in pods.values()) > stale

        address.ports = [port_of(pod, hop) for pod in pods.values()]
        address.cut()
        for images in (3, 200) * 5:
            assert_right(front, images)


@pytest.mark.parametrize("hop", ["grpc-v2", large("v2"), large("v1")])
def test_versions_at_addresses_of_their_own(pods, hop):
    hosts = ",".join(f"127.0.0.1:{port_of(pod, hop)}" for pod in pods.values())
    with transformer_for(SimpleNamespace(host=hosts, grpc_host=hosts), hop) as front:
        wait_until(lambda: metric(front, "predictors_ready") == len(pods), "every pod")
        before = list(map(answered, pods.values()))
        for images in (1, 3, 200) * 4:
            assert_right(front, images)
        assert all(answered(pod) > n for pod, n in zip(pods.values(), before, strict=True))
