"""One release, with the predictor that has no torch, through switches, rollouts and scaling."""

import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image

from e2e.cluster import INDEX, LABEL, MODEL, PHOTO, Release, predict, top, wait_for
from e2e.load import load, no_failure


@pytest.fixture(scope="module")
def pair(namespace, caller):
    release = Release(namespace, "traffic").install(f"--set=test.expectedLabel={LABEL}")
    yield release
    release.uninstall()


@pytest.fixture(scope="module", params=["v1", "v2", "grpc-v2"])
def hop(request, pair):
    deployment = f"deploy/{pair.resource('transformer')}"
    pair.namespace.kubectl("set", "env", deployment, f"PREDICTOR_PROTOCOL={request.param}")
    pair.settle("transformer")
    return request.param


def test_the_optimized_image_serves_without_torch(pair):
    [pod] = pair.pods("predictor")
    script = "from importlib.util import find_spec; print(find_spec('torch'))"
    assert pair.namespace.kubectl("exec", pod, "--", "python", "-c", script).strip() == "None"
    assert LABEL in pair.test()


@pytest.mark.parametrize(("triton", "port"), [(tritonclient.http, 8080), (tritonclient.grpc, 8081)])
def test_the_predictor_takes_tensors_and_bytes(pair, triton, port):
    pixels = np.asarray(Image.open(PHOTO).resize((224, 224))) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    inputs = {
        "FP32": pixels.transpose(2, 0, 1)[None].astype(np.float32),
        "BYTES": np.array([PHOTO.read_bytes()], dtype=object),
    }
    with (
        pair.forward("predictor", port) as address,
        triton.InferenceServerClient(address) as client,
    ):
        for datatype, array in inputs.items():
            tensor = triton.InferInput("input-0", array.shape, datatype)
            tensor.set_data_from_numpy(array)
            assert client.infer(MODEL, [tensor]).as_numpy("output-0").argmax() == INDEX


def test_the_variable_alone_switches_the_hop(pair, hop):
    [pod] = pair.pods("predictor")
    with pair.forward("predictor") as address:
        direct = predict(address)
    before = pair.served(pod, protocol=hop)
    with pair.forward("transformer") as address:
        relayed = predict(address)
    assert pair.served(pod, protocol=hop) == before + 1
    assert top(relayed) == (LABEL, INDEX)
    assert relayed["predictions"][0] == [
        pytest.approx(entry, abs=1e-5) for entry in direct["predictions"][0]
    ]


@pytest.mark.parametrize("service", ["transformer", "predictor"])
def test_a_rollout_fails_no_request(pair, hop, service, record_property):
    old = pair.pods(service)
    with no_failure(pair, record_property):
        pair.namespace.kubectl("rollout", "restart", f"deploy/{pair.resource(service)}")
        pair.settle(service)
    assert not old.keys() & pair.pods(service).keys()


def test_a_new_predictor_gets_its_share(pair, hop, record_property):
    [old] = pair.pods("predictor")

    def ready_pod():
        new = [pod for name, pod in pair.pods("predictor").items() if name != old]
        statuses = new and new[0].status.container_statuses
        return statuses and statuses[0].ready and new[0].metadata.name

    def share_of_the_next_hundred(new):
        before = np.array([pair.served(new), pair.served(old)])
        enough = len(replies) + 100
        wait_for("enough requests", lambda: len(replies) >= enough, 60)
        served = np.array([pair.served(new), pair.served(old)]) - before
        return served[0] / served.sum()

    try:
        with load(pair) as replies:
            start = time.monotonic()
            pair.scale("predictor", 2)
            new = wait_for("the new pod", ready_pod, 60)
            while (share := share_of_the_next_hundred(new)) < 0.3:
                assert time.monotonic() - start < 60, f"the new pod carries {share:.0%}"
            seconds = time.monotonic() - start
    finally:
        pair.scale("predictor", 1)
        pair.settle("predictor")
    assert seconds < 60
    assert [reply for reply in replies if not reply.right] == []
    record_property("share", f"{share:.0%}, {seconds:.0f} s after scaling")


def test_service_returns_after_scaling_to_zero(pair, record_property):
    [transformer] = pair.pods("transformer")
    with load(pair) as replies:
        try:
            pair.scale("predictor", 0)
            pair.settle("predictor")
            first = len(replies)
            # Long enough for a liveness probe, and for readiness to give up on a pod.
            time.sleep(12)
            outage = replies[first:]
        finally:
            pair.scale("predictor", 1)
        start = time.monotonic()
        wait_for("service to return", lambda: all(reply.right for reply in replies[-20:]), 120)
        seconds = time.monotonic() - start
    slowest = max(reply.seconds for reply in outage)
    assert {reply.status for reply in outage} == {503}
    assert slowest < 5
    assert {reply.status for reply in replies} == {200, 503}
    [status] = pair.pods("transformer")[transformer].status.container_statuses
    assert status.restart_count == 0
    about_it = f"--field-selector=involvedObject.name={transformer}"
    assert "Liveness probe failed" not in pair.namespace.kubectl("get", "events", about_it)
    record_property("outage", f"{len(outage)} replies of 503, the slowest in {slowest:.2f} s")
    record_property("back", f"{seconds:.0f} s after scaling")
