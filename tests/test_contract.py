"""Contracts by themselves, then on every route to several models in one predictor."""

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from pixrelay import BadInputError, TensorSpec
from pixrelay.model.contract import conform
from tests.support.requests import ok, png, v1_raw
from tests.support.services import HOPS, every_front, running

pytestmark = pytest.mark.warm_starts
CONFIG = """
models:
  whole:
    inputs: [{dtype: int32, shape: [-1, 2]}]
  loose:
    inputs: [{shape: [-1, 2], enforce_dtype: false, enforce_shape: false}]
    outputs: [{shape: [-1, -1]}]
  fickle:
    inputs: [{sample: [[1, 2]]}]
    outputs: [{name: same, shape: [-1, 2]}]
  pair:
    inputs: [{name: numbers, shape: [-1, 2]}, {name: counts, dtype: int64, shape: [-1]}]
  embedding:
    recipe: {size: 8, mean: 0, std: 1}
"""
MODELS = {"whole": "Double", "loose": "Double"} | {
    name: name.title() for name in ("fickle", "pair", "embedding")
}


@pytest.mark.parametrize("dtype", ["fp32", "float32", "TYPE_FP32", "torch.float32", np.float32])
def test_names_of_a_dtype(dtype):
    assert TensorSpec(dtype, [1]).dtype == "FP32"


@pytest.mark.parametrize(
    ("dtype", "shape"), [("complex64", [1]), (None, [1]), ("FP32", [-2]), ("FP32", [1.5])]
)
def test_what_is_no_spec(dtype, shape):
    with pytest.raises((ValueError, TypeError)):
        TensorSpec(dtype, shape)


def test_a_spec_from_a_sample():
    assert TensorSpec.from_sample(np.zeros((7, 4), np.uint8)) == TensorSpec("UINT8", [-1, 4])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1.7], "INT32"), ([256], "UINT8"), ([-1], "UINT64"), ([1e6], "FP16"), ([2**24 + 1], "FP32")],
)
def test_no_cast_changes_a_value(values, dtype):
    with pytest.raises(BadInputError, match="which it can't hold"):
        conform(np.array(values), TensorSpec(dtype, [-1], enforce_dtype=False))


def test_nothing_is_reshaped():
    image = np.zeros((4, 4, 3), np.float32)
    with pytest.raises(BadInputError, match=r"expected FP32 \[3, 4, 4\], got FP32 \[4, 4, 3\]"):
        conform(image, TensorSpec("FP32", [3, 4, 4]))
    assert conform(image, TensorSpec("FP32", [3, 4, 4], enforce_shape=False)).shape == (4, 4, 3)


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    (config := tmp_path_factory.mktemp("contracts") / "config.yaml").write_text(CONFIG)
    models = [f"--model={k}=tests/data/contract_models.py:{v}" for k, v in MODELS.items()]
    with (
        running("predictor", *models, "--config", config, "--engine", "torch") as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, fronts):
    return fronts[request.param]


def outcome(reply, read=lambda document: document):
    return reply.status_code, read(reply.json()) if reply.is_success else reply.json()["error"]


def by_serve(front, model, array):
    return outcome(front.http.post(f"/serve/{model}", json=array.tolist()))


def by_predictions(front, model, array):
    return outcome(front.http.post(f"/predictions/{model}", json=array.tolist()))


def by_v1(front, model, array):
    reply = front.http.post(f"/v1/models/{model}:predict", json={"instances": array.tolist()})
    return outcome(reply, lambda document: document["predictions"])


def by_v2(front, model, array):
    tensor = {"name": "x", "shape": array.shape, "data": array.tolist()}
    body = {"inputs": [tensor | {"datatype": np_to_triton_dtype(array.dtype)}]}
    return outcome(
        front.http.post(f"/v2/models/{model}/infer", json=body),
        lambda reply: np.reshape(
            reply["outputs"][0]["data"], reply["outputs"][0]["shape"]
        ).tolist(),
    )


def by_grpc(front, model, array):
    tensor = tritonclient.grpc.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    with tritonclient.grpc.InferenceServerClient(front.grpc_host) as client:
        try:
            reply = client.infer(model, [tensor.set_data_from_numpy(array)])
        except InferenceServerException as error:
            statuses = {"StatusCode.INVALID_ARGUMENT": 400, "StatusCode.INTERNAL": 500}
            return statuses[error.status()], error.message()
    return 200, reply.as_numpy(reply.get_response().outputs[0].name).tolist()


@pytest.mark.parametrize("send", [by_serve, by_predictions, by_v1, by_v2, by_grpc])
@pytest.mark.parametrize(
    ("model", "array", "status", "expected"),
    [
        ("whole", np.int32([[1, 2]]), 200, [[2, 4]]),
        ("whole", np.int32([[1, 2, 3]]), 400, "expected INT32 [-1, 2], got INT32 [1, 3]"),
        ("whole", np.int32([1, 2]), 400, "expected INT32 [-1, 2], got INT32 [2]"),
        ("whole", np.float32([[1.5, 2]]), 400, "expected INT32"),
        ("loose", np.int64([[1, 2, 3]]), 200, [[2, 4, 6]]),
        ("fickle", np.float64([[1.5, 2]]), 200, [[1.5, 2]]),
        ("fickle", np.float32([[666, 2]]), 500, "'same': expected FP32 [-1, 2], got FP32 [1, 1]"),
    ],
)
def test_on_every_route(front, send, model, array, status, expected):
    got_status, got = send(front, model, array)
    assert got_status == status, got
    assert got == expected if status == 200 else expected in got


def test_a_stated_dtype_must_match(front):
    status, message = by_grpc(front, "whole", np.int64([[1, 2]]))
    assert (status, message) == (400, "input 'input-0': expected INT32 [-1, 2], got INT64 [1, 2]")


def test_several_inputs_and_outputs(front):
    reply = front.http.post("/serve/pair", json={"counts": [3], "numbers": [[1, 2]]})
    assert ok(reply) == [{"scaled": [3, 6], "next": 4}]
    status, message = by_serve(front, "pair", np.array([[1, 2]]))
    assert status == 400
    assert "['numbers', 'counts']" in message


def test_metadata_shows_each_models_contract(front):
    assert ok(front.http.get("/v1/models"))["models"] == list(MODELS)
    metadata = ok(front.http.get("/v2/models/fickle"))
    assert metadata["inputs"] == [{"name": "input-0", "datatype": "FP32", "shape": [-1, 2]}]
    assert metadata["outputs"] == [{"name": "same", "datatype": "FP32", "shape": [-1, 2]}]


def test_images_go_only_to_the_model_that_takes_them(front):
    np.testing.assert_allclose(v1_raw(front, "embedding", png((255, 0, 51))), [[1, 0, 0.2]], 1e-5)
    status, message = outcome(front.http.post("/serve/whole", content=png("red")))
    assert status == 400
    assert "expected INT32 [-1, 2]" in message
