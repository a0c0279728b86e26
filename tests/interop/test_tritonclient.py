"""tritonclient's calls, as Triton's own image client makes them."""

import asyncio

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

from tests.protocol.wire import triton_inputs
from tests.support.requests import png

IMAGES = {"input-0": np.array([png((250, 5, 5)), png((5, 5, 250))], object)}


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def api(request):
    return request.param


@pytest.fixture
def address(api, front):
    return front.host if api is tritonclient.http else front.grpc_host


@pytest.fixture
def client(api, address):
    with api.InferenceServerClient(address) as client:
        yield client


def test_health_and_metadata(api, client):
    as_json = {"as_json": True} if api is tritonclient.grpc else {}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("tiny", "1")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    index = client.get_model_repository_index(**as_json)
    assert (index["models"] if as_json else index) == [{"name": "tiny", "state": "READY"}]

    (tensor,) = client.get_model_metadata("tiny", **as_json)["inputs"]
    assert (tensor["name"], tensor["datatype"]) == ("input-0", "FP32")
    assert list(map(int, tensor["shape"])) == [-1, 3, 224, 224]

    config = client.get_model_config("tiny", **as_json)
    config = config["config"] if as_json else config
    (tensor,) = config["input"]
    assert config["max_batch_size"] == 256
    assert (tensor["data_type"], tensor["format"]) == ("TYPE_FP32", "FORMAT_NCHW")
    assert list(map(int, tensor["dims"])) == [3, 224, 224]


def test_classification(api, client):
    inputs = triton_inputs(api, IMAGES)
    logits = client.infer("tiny", inputs).as_numpy("output-0")
    top = [api.InferRequestedOutput("output-0", class_count=3)]
    classes = client.infer("tiny", inputs, outputs=top).as_numpy("output-0")
    assert classes.shape == (2, 3)
    assert classes[:, 0].tolist() == [b"%.6f:0:red" % logits[0, 0], b"%.6f:2:blue" % logits[1, 2]]
    values = [[float(entry.split(b":")[0]) for entry in row] for row in classes]
    np.testing.assert_allclose(values, -np.sort(-logits)[:, :3], atol=1e-4)


def test_tritons_request_parameters(api, client):
    inputs = triton_inputs(api, IMAGES)
    options = {"priority": 1, "timeout": 60_000_000, "parameters": {"mine": "x"}}
    assert client.infer("tiny", inputs, **options).as_numpy("output-0").shape == (2, 8)
    with pytest.raises(InferenceServerException) as caught:
        client.infer("tiny", inputs, timeout=1)
    assert caught.value.status() in ("504", "StatusCode.DEADLINE_EXCEEDED")


def test_a_refusal_keeps_its_message(api, client):
    inputs = triton_inputs(api, {"input-0": np.array([png("red"), b"<!DOCTYPE html>"], object)})
    with pytest.raises(InferenceServerException, match=r"input-0\[1\]: not an image") as caught:
        client.infer("tiny", inputs)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_the_asyncio_client(api, address):
    async def infer():
        async with api.aio.InferenceServerClient(address) as client:
            return await client.infer("tiny", triton_inputs(api, IMAGES))

    assert asyncio.run(infer()).as_numpy("output-0").argmax(1).tolist() == [0, 2]
