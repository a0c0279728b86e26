"""KServe's clients, transformer and controller before our services."""

import json
import subprocess

import httpx
import numpy as np
import pytest

from tests.support.requests import b64, ok, png, v1_raw, v2_grpc
from tests.support.services import HOPS, ROOT, running

FRONTS = ("predictor", *HOPS)


@pytest.fixture(scope="module")
def calls(kserve_python, tiny_fronts):
    addresses = {name: (front.url, front.grpc_host) for name, front in tiny_fronts.items()}
    command = [kserve_python, "tests/interop/kserve_calls.py", "examples/coffee.jpg"]
    done = subprocess.run(
        [*command, json.dumps(addresses)], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def logits(tiny_fronts, coffee):
    sent = {"image": np.array([coffee], object), "tensor": np.ones((1, 3, 224, 224), np.float32)}
    return {kind: v2_grpc(tiny_fronts["predictor"], "tiny", array) for kind, array in sent.items()}


@pytest.mark.parametrize("name", FRONTS)
def test_its_probes(calls, name):
    assert calls[name]["probes"] == [True] * 8


@pytest.mark.parametrize("name", FRONTS)
def test_its_v1_client(calls, name, logits):
    replies = calls[name]["v1"]
    assert replies["image"]["predictions"][0][0]["index"] == logits["image"].argmax()
    np.testing.assert_allclose(replies["tensor"]["predictions"], logits["tensor"], atol=1e-4)


@pytest.mark.parametrize("client", ["v2", "grpc"])
@pytest.mark.parametrize("name", FRONTS)
def test_its_v2_clients(calls, name, client, logits):
    replies = calls[name][client]
    for kind, expected in logits.items():
        assert len(replies[kind]) > 1
        for form, got in replies[kind].items():
            np.testing.assert_allclose(got, expected, atol=1e-4, err_msg=form)
    assert "expected FP32 [-1, 3, 224, 224], got FP32 [224, 224]" in replies["refusal"]


@pytest.mark.parametrize(
    ("hop", "binary"), [("v1", False), *((h, b) for h in ("v2", "grpc-v2") for b in (False, True))]
)
def test_its_transformer_before_our_predictor(kserve, tiny_fronts, hop, binary):
    images = [png((200, 30, 30)), png((30, 30, 200))]
    body = {"instances": [{"image": {"b64": b64(i)}} for i in images], "binary": binary}
    url = f"http://{kserve[hop].host}/v1/models/tiny:predict"
    rows = ok(httpx.post(url, json=body, timeout=60, trust_env=False))["predictions"]
    expected = v2_grpc(tiny_fronts["predictor"], "tiny", np.array(images, object))
    np.testing.assert_allclose(rows, expected, atol=1e-2)


def test_its_controllers_arguments(tiny_folder):
    """The predictor gets none but its storage, so it does not know the service's name."""
    with running("predictor", env={"STORAGE_URI": tiny_folder.parent}) as predictor:
        arguments = ["--model_name", "shop", "--predictor_host", predictor.host, "--workers", 2]
        arguments += ["--predictor_protocol", "v2"]
        with running("transformer", *arguments) as transformer:
            assert ok(transformer.http.get("/v1/models"))["models"] == ["shop"]
            assert v1_raw(transformer, "shop", png("red"))[0][0]["label"] == "red"
