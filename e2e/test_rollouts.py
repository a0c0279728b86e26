"""What goes wrong when a model is shipped, on two predictors that follow a bucket under load."""

import time

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from e2e.cluster import wait_for
from e2e.load import load
from tests.support.seaweed import needs_seaweed

CONFIG = b"labels: [red, green, blue]\nrecipe: {size: 32, mean: 0, std: 1}\n"


def colour_model(width):
    """An ONNX file that names a photo's strongest channel, with 4 * width ** 2 bytes of weights."""
    widen = np.eye(3, width, dtype=np.float32)
    weights = {"widen": widen, "keep": np.eye(width, dtype=np.float32), "narrow": widen.T}
    nodes = [
        helper.make_node("GlobalAveragePool", ["photo"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["means"]),
        helper.make_node("MatMul", ["means", "widen"], ["wide"]),
        helper.make_node("MatMul", ["wide", "keep"], ["kept"]),
        helper.make_node("MatMul", ["kept", "narrow"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "colour",
        [helper.make_tensor_value_info("photo", TensorProto.FLOAT, ["rows", 3, 32, 32])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["rows", 3])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


@needs_seaweed
@pytest.mark.usefixtures("caller")
def test_bad_uploads_and_a_rollback_fail_no_request(release, namespace, seaweed, record_property):
    def put(path, content):
        seaweed.bucket.put(f"repo/{path}", content)

    def restarts():
        pods = release.pods("predictor").items()
        return {
            name: sum(c.restart_count for c in p.status.container_statuses or ())
            for name, p in pods
        }

    def wait_until_alone(version):
        """Returns when the other version last answered."""
        last_other = time.monotonic()
        while time.monotonic() < last_other + 8:  # longer than a poll of either service
            seen = len(replies)
            wait_for("a reply", lambda seen=seen: len(replies) > seen + 10, 30)
            if any(reply.version != version for reply in replies[seen:]):
                last_other = time.monotonic()
            assert time.monotonic() < started + 120, f"version {version} never took over"
        return last_other

    put("colour/config.yaml", CONFIG)
    put("colour/1/model.onnx", colour_model(1000))
    predictor = {"modelRepository": "s3://models/repo", "modelControl": "poll", "replicas": 2}
    predictor |= {"storageSecretName": "storage"}
    # With the chart's CPU request, a node of two CPUs has no room for the rollout's third pod.
    requests = {"cpu": "100m", "memory": "256Mi"}
    predictor["resources"] = {"requests": requests, "limits": {"memory": "700Mi"}}
    release.install(values={"predictor": predictor})
    old_pods = restarts()
    with load(release, "colour") as replies:
        # The node learns a new Service's route a moment after its pods are ready.
        wait_for("the Service's route", lambda: all(reply.right for reply in replies[-100:]))
        replies.clear()
        started = time.monotonic()
        put("colour/2/model.onnx", colour_model(1001))
        put("colour/config.yaml", CONFIG + b"traffic: {2: 100}")
        wait_until_alone("2")
        started = time.monotonic()
        put("colour/config.yaml", CONFIG + b"traffic: {1: 100}")
        record_property("a rollback took", f"{(seconds := wait_until_alone('1') - started):.1f} s")
        assert seconds < 15

        put("colour/3/model.onnx", colour_model(10_000))  # 400 MB
        put("colour/config.yaml", CONFIG + b"traffic: {3: 100}")
        for pod in old_pods:
            wait_for(
                "the large version to be refused",
                lambda pod=pod: release.metric(pod, "pixrelay_model_refusals_total"),
            )
            assert release.metric(pod, "pixrelay_repository_faults", model="colour")
            assert "is left for models; raise --memory-limit" in namespace.kubectl("logs", pod)
        assert "3" not in {reply.version for reply in replies}
        put("colour/config.yaml", CONFIG + b"traffic: {1: 100}")

        put("other/1/model.onnx", b"not a model")
        namespace.kubectl("rollout", "restart", f"deploy/{release.resource('predictor')}")
        wait_for("the new pod to exit", lambda: any(restarts().values()))
        [new_pod] = restarts().keys() - old_pods.keys()
        [status] = release.pods("predictor")[new_pod].status.container_statuses
        assert "can't serve other" in status.last_state.terminated.message
        assert not status.ready
        assert old_pods.items() <= restarts().items()
        assert release.deployment("predictor").status.ready_replicas == 2
    assert [reply for reply in replies if not reply.right] == []
    record_property("failed", f"0 of {len(replies)}")
