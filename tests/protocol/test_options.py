"""Options under `parameters`, and the output `answers`, wherever the answer is made."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.protocol.wire import refusal
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, every_front, running, transformer_for

pytestmark = pytest.mark.warm_starts
V1, V2 = "/v1/models/tiny:predict", "/v2/models/tiny/infer"
RED, BLUE = png("red"), png("blue")
IMAGES = {"image": np.array([RED, BLUE], object)}
INSTANCES = [{"b64": b64(RED)}, {"b64": b64(BLUE)}]
HOOK = """
class Preprocess:
    def preprocess(self, body, state, collect):
        return body["instances"][0]["b64"] if isinstance(body, dict) else body
"""
PLACES = [
    *(f"{kind} {hop}" for kind in ("plain", "hooked") for hop in ("predictor", *HOPS)),
    "hooked transformer",
]
by_triton = pytest.mark.parametrize("api", [tritonclient.http, tritonclient.grpc])


@pytest.fixture(scope="module")
def places(tiny_folder, tiny_fronts, tmp_path_factory):
    (hook := tmp_path_factory.mktemp("hook") / "hook.py").write_text(HOOK)
    with ExitStack() as stack:
        enter, flags = stack.enter_context, ("--preprocess", hook)
        predictor = enter(running("predictor", "--model", tiny_folder, *flags))
        own = enter(transformer_for(tiny_fronts["predictor"], "grpc-v2", *flags))
        yield {"plain": tiny_fronts, "hooked": enter(every_front(predictor)) | {"transformer": own}}


@pytest.fixture(params=PLACES)
def place(request, places):
    kind, name = request.param.split()
    return places[kind][name]


def infer(api, front, model, tensors, outputs, **parameters):
    inputs = [
        api.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in tensors.items()
    ]
    named = list(map(api.InferRequestedOutput, outputs))
    address = front.grpc_host if api is tritonclient.grpc else front.host
    with api.InferenceServerClient(address) as client:
        return client.infer(model, inputs, outputs=named, parameters=parameters)


def answers_of(result):
    return [json.loads(text) for text in result.as_numpy("answers")]


def labels(answers):
    return [[entry["label"] for entry in answer] for answer in answers]


def predict(front, parameters, query=""):
    return front.http.post(V1 + query, json={"instances": INSTANCES, "parameters": parameters})


@pytest.mark.parametrize("top_k", [1, 1.0, "1"])
def test_v1(place, top_k):
    assert labels(ok(predict(place, {"top_k": top_k}))["predictions"]) == [["red"], ["blue"]]


@pytest.mark.parametrize("route", ["serve", "predictions"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_bare_route_with_instances(place, route, encoding):
    def post(top_k, query=""):
        body = json.dumps({"instances": INSTANCES[:1], "parameters": {"top_k": top_k}})
        return place.http.post(f"/{route}/tiny{query}", content=body.encode(encoding))

    assert labels([ok(post(1))]) == [["red"]]
    assert len(ok(post(1, "?top_k=2"))) == 2
    assert refusal(post(0)).startswith("top_k: expected")


@by_triton
def test_v2_answers_are_v1s(place, api):
    expected = ok(predict(place, {"top_k": 2}))["predictions"]
    result = infer(api, place, "tiny", IMAGES, ["answers"], top_k=2)
    assert answers_of(result) == expected
    assert result.as_numpy("output-0") is None


@by_triton
def test_answers_beside_a_tensor(place, api):
    result = infer(api, place, "tiny", IMAGES, ["answers", "output-0"], top_k=1)
    assert labels(answers_of(result)) == [["red"], ["blue"]]
    assert result.as_numpy("output-0").argmax(1).tolist() == [0, 2]


@by_triton
def test_v2_reads_no_options_unless_answers_are_named(place, api):
    result = infer(api, place, "tiny", IMAGES, [], top_k=0, crops="some")
    assert (result.as_numpy("output-0").shape, result.as_numpy("answers")) == ((2, 8), None)


def test_ready_tensors_get_answers_by_name(place):
    white = {"x": np.full((1, 3, 224, 224), 2, np.float32)}
    result = infer(tritonclient.grpc, place, "tiny", white, ["answers"], top_k=1)
    assert labels(answers_of(result)) == [["white"]]


def test_the_query_wins(place):
    assert len(ok(predict(place, {"top_k": 1}, "?top_k=3"))["predictions"][0]) == 3
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [b64(RED)]}
    body = {"inputs": [tensor], "outputs": [{"name": "answers"}], "parameters": {"top_k": 1}}
    for query, classes in (("", 1), ("?top_k=3", 3)):
        (output,) = ok(place.http.post(V2 + query, json=body))["outputs"]
        assert (output["name"], output["datatype"], output["shape"]) == ("answers", "BYTES", [1])
        assert len(json.loads(output["data"][0])) == classes


def test_a_bad_value_is_named(place):
    for value in (0, -1, 1.5, True, "many", [1], {"k": 1}):
        assert refusal(predict(place, {"top_k": value})).startswith("top_k: expected a whole")
    assert "crops: expected true or false, got 'some'" in refusal(predict(place, {"crops": "some"}))
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*top_k: expected"):
        infer(tritonclient.grpc, place, "tiny", IMAGES, ["answers"], top_k=0)


def test_other_parameters_are_ignored(place):
    expected = ok(place.http.post(V1, json={"instances": INSTANCES}))
    for parameters in (None, "text", [1], {"top_k": None}, {"é": [[1, 2]], "long": "x" * 99_999}):
        assert ok(predict(place, parameters)) == expected


def test_crops(front):
    assert len(ok(predict(front, {"crops": True}))["crops"]) == 2
    assert "crops" not in ok(predict(front, {"crops": True}, "?crops=False"))


def test_a_bad_image_is_located_in_its_input(front):
    with pytest.raises(InferenceServerException, match=r"image\[1\]: not an image"):
        infer(
            tritonclient.grpc, front, "tiny", {"image": np.array([RED, b"?"], object)}, ["answers"]
        )


@by_triton
def test_a_model_keeps_its_own_answers(zoo, api):
    result = infer(api, zoo, "oracle", {"x": np.ones((1, 2), np.float32)}, ["answers"])
    assert result.as_numpy("answers").tolist() == [[2, 2]]


def test_outputs_without_rows_are_one_answer(zoo):
    tensors = {"values": np.ones(1, np.float32), "limit": np.zeros((), np.float32)}
    result = infer(tritonclient.grpc, zoo, "above", tensors, ["answers"], top_k="not its option")
    assert answers_of(result) == [{"count": 1, "where": [[0]], "log": [0]}]


def test_the_openapi_document_has_them(tiny_fronts):
    paths = ok(tiny_fronts["predictor"].http.get("/openapi.json"))["paths"]
    v1, v2 = (paths[p]["post"]["requestBody"]["content"]["application/json"] for p in (V1, V2))
    for schema in (v1["schema"]["anyOf"][0], v2["schema"]):
        assert schema["properties"]["parameters"]["properties"]["top_k"]["minimum"] == 1
    assert "`answers`" in v2["schema"]["properties"]["outputs"]["description"]
