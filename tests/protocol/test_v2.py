"""The Open Inference Protocol and its extensions, on both services and over every hop."""

import gzip
import json
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.protocol import wire
from tests.protocol.wire import LENGTH, NUMPY, arrays, assert_same, refusal, triton_infer
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, transformer_for

pytestmark = pytest.mark.warm_starts
both_apis = pytest.mark.parametrize("api", [triton_http, triton_grpc], ids=["http", "grpc"])

PIXELS = {"pixels": (np.arange(96, dtype=np.float32) / 4).reshape(2, 3, 4, 4)}
CORNERS = {"output-0": PIXELS["pixels"][:, :, 0, 0]}
CORNER = "/v2/models/corner/infer"


def extremes(datatype):
    dtype = np.dtype(NUMPY[datatype])
    if datatype == "BYTES":
        return np.array([[b"", "n\u00e4he".encode()], [b"[1]", b"a\0"]], object)
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1]], dtype)
    return np.array([[-0.0, 1 / 3], [60000, 1e-7]]).astype(dtype)


EVERYTHING = {datatype: extremes(datatype) for datatype in NUMPY}


@both_apis
def test_every_datatype_goes_through_and_back(zoo, api):
    tensors = EVERYTHING | {"BYTES": np.array([[b"\xff\0", b""], [b"text", b"\0"]], object)}
    backwards = dict(reversed(tensors.items()))
    assert_same(arrays(triton_infer(api, zoo, "echo", backwards)), tensors)


def test_json_and_binary_tensors_mix_both_ways(zoo):
    wanted = {"UINT64": False, "FP32": True, "BYTES": False, "FP16": False, "BF16": True}
    outputs = [triton_http.InferRequestedOutput(name, binary) for name, binary in wanted.items()]
    as_json = ("BOOL", "UINT64", "INT8", "FP16", "FP64", "BYTES")
    result = triton_infer(triton_http, zoo, "echo", EVERYTHING, as_json, outputs=outputs)
    assert {o["name"]: "data" not in o for o in result.get_response()["outputs"]} == wanted
    got = arrays(result)
    got["BYTES"] = np.vectorize(str.encode, otypes=[object])(got["BYTES"])
    assert_same(got, {name: EVERYTHING[name] for name in wanted})


def test_an_outputs_flag_wins_over_the_requests(zoo):
    body = wire.json_request(
        {"values": np.ones(2, np.float32), "limit": np.float32(0)},
        parameters={"binary_data_output": True},
        outputs=[{"name": "count", "parameters": {"binary_data": False}}, {"name": "where"}],
    )
    reply = zoo.http.post("/v2/models/above/infer", content=body)
    length = int(reply.headers[LENGTH])
    count, where = json.loads(reply.content[:length])["outputs"]
    assert (count["data"], where["parameters"]) == ([2], {"binary_data_size": 16})
    assert reply.content[length:] == np.array([0, 1], "<i8").tobytes()


@pytest.mark.parametrize(("values", "where"), [([1, 3, 4], [1, 2]), ([1], []), ([], [])])
def test_scalars_and_empty_tensors(zoo, values, where):
    tensors = {"values": np.array(values, np.float32), "limit": np.array(2, np.float32)}
    got = wire.typed_arrays(wire.grpc_infer(zoo, wire.typed_request("above", tensors)))
    np.testing.assert_allclose(got.pop("log"), np.log(tensors["values"]), rtol=1e-6)
    assert_same(got, {"count": np.array(len(where)), "where": np.array(where, int).reshape(-1, 1)})


@pytest.mark.parametrize("hop", ["predictor", *HOPS])
def test_outputs_that_are_not_finite(zoo_fronts, hop):
    tensors = {"values": np.array([1, 0, -1], np.float32), "limit": np.array(2, np.float32)}
    log = triton_infer(triton_grpc, zoo_fronts[hop], "above", tensors).as_numpy("log")
    np.testing.assert_array_equal(log, [0, np.nan if hop == "v1" else -np.inf, np.nan])
    reply = zoo_fronts[hop].http.post("/v2/models/above/infer", content=wire.json_request(tensors))
    assert ok(reply)["outputs"][2]["data"] == [0, None, None]


def test_a_lone_text_input_keeps_its_shape(zoo):
    words = np.array([[b"a", b"\xff"], [b"c", b"d"]], object)
    result = triton_infer(triton_grpc, zoo, "words", {"words": words})
    assert_same(arrays(result), {"output-0": words[:, ::-1]})


@both_apis
def test_images_go_with_other_inputs(zoo, api):
    images = np.array([png((255, 0, 0)), png((0, 0, 255)), png((0, 255, 0))] * 4, object)
    gain = np.arange(1, 13)
    got = arrays(triton_infer(api, zoo, "tinted", {"gain": gain, "image": images}))
    assert got["brightest"].tolist() == [0, 2, 1] * 4
    np.testing.assert_allclose(got["colour"], np.eye(3)[got["brightest"]] * gain[:, None], 1e-6)
    with pytest.raises(InferenceServerException, match="12 rows in every input"):
        triton_infer(api, zoo, "tinted", {"gain": gain[:2], "image": images})


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP64"])
def test_floats_of_another_width_are_cast(zoo, datatype):
    tensors = {"INPUT__0": PIXELS["pixels"].astype(NUMPY[datatype])}
    for api in (triton_http, triton_grpc):
        assert_same(arrays(triton_infer(api, zoo, "corner", tensors)), CORNERS)


def test_a_cast_never_changes_a_value(zoo):
    def send(array):
        return refusal(zoo.http.post(CORNER, content=wire.json_request({"pixels": array})))

    assert "expected FP32 [-1, 3, 4, 4], got UINT8" in send(PIXELS["pixels"].astype(np.uint8))
    assert "got 1e+300, which it can't hold" in send(np.full((1, 3, 4, 4), 1e300))


@pytest.mark.parametrize("hop", HOPS)
def test_wire_dtype_narrows_a_binary_hop(zoo_fronts, hop):
    image = {"image": np.array([png((200, 100, 50))], object)}
    exact = triton_infer(triton_grpc, zoo_fronts["predictor"], "corner", image).as_numpy("output-0")
    halved = exact.astype(np.float16).astype(np.float32)
    assert (halved != exact).all()
    with transformer_for(zoo_fronts["predictor"], hop, "--wire-dtype", "FP16") as narrow:
        got = arrays(triton_infer(triton_grpc, narrow, "corner", image))
        assert_same(got, {"output-0": exact if hop == "v1" else halved})
        assert ("--wire-dtype FP16 is ignored" in narrow.log) == (hop == "v1")


def test_a_raw_request_is_one_row_or_one_image(zoo):
    def send(body):
        return zoo.http.post(CORNER, content=body, headers={LENGTH: "0"})

    def output(reply):
        return np.frombuffer(reply.content[int(reply.headers[LENGTH]) :], "<f4")

    row = PIXELS["pixels"][1].tobytes()
    assert output(send(row)).tolist() == CORNERS["output-0"][1].tolist()
    like_a_jpeg = b"\xff\xd8\xff\x3f"
    assert output(send(like_a_jpeg + row[4:]))[:1].tobytes() == like_a_jpeg
    assert output(send(png((255, 0, 0))))[0] == pytest.approx((1 - 0.485) / 0.229)
    assert "needs 192 bytes, got 191" in refusal(send(row[1:]))


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression_both_ways(zoo, coding):
    options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    assert_same(arrays(triton_infer(triton_http, zoo, "corner", PIXELS, **options)), CORNERS)
    by_grpc = triton_infer(triton_grpc, zoo, "corner", PIXELS, compression_algorithm=coding)
    assert_same(arrays(by_grpc), CORNERS)
    body = wire.json_request(PIXELS)
    reply = zoo.http.post(CORNER, content=body, headers={"accept-encoding": coding})
    assert reply.headers["content-encoding"] == coding
    assert ok(reply)["outputs"][0]["data"] == CORNERS["output-0"].ravel().tolist()


def test_bad_compression_is_named(zoo):
    def send(body, coding):
        return zoo.http.post(CORNER, content=body, headers={"content-encoding": coding})

    body = wire.json_request(PIXELS)
    assert "does not match" in refusal(send(zlib.compress(body, wbits=-15), "deflate"))
    assert "cut short" in refusal(send(gzip.compress(body)[:-9], "gzip"))
    assert "does not match its Content-Encoding" in refusal(send(body[1:], "gzip"))
    assert "expected gzip or deflate, got 'br'" in refusal(send(body, "br"))


def test_typed_contents_get_a_typed_reply(zoo):
    reply = wire.grpc_infer(zoo, wire.typed_request("corner", PIXELS))
    assert_same(wire.typed_arrays(reply), CORNERS)


def test_a_16_bit_output_makes_the_reply_raw(zoo):
    wide = {name: EVERYTHING[name].astype(np.float32) for name in ("FP16", "BF16")}
    request = wire.typed_request("echo", EVERYTHING | wide)
    assert_same(arrays(triton_grpc.InferResult(wire.grpc_infer(zoo, request))), EVERYTHING)
    for name in wire.TYPED_FIELDS:
        request.outputs.add(name=name)
    typed = {name: EVERYTHING[name] for name in wire.TYPED_FIELDS}
    assert_same(wire.typed_arrays(wire.grpc_infer(zoo, request)), typed)


def test_typed_and_raw_contents_do_not_mix(zoo):
    request = wire.typed_request("corner", PIXELS)
    request.raw_input_contents.append(PIXELS["pixels"].tobytes())
    with pytest.raises(grpc.RpcError, match="both contents and raw contents") as caught:
        wire.grpc_infer(zoo, request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@both_apis
def test_only_requested_outputs_come_back(zoo, api):
    outputs = [api.InferRequestedOutput(name) for name in ("INT8", "BOOL")]
    got = arrays(triton_infer(api, zoo, "echo", EVERYTHING, outputs=outputs))
    assert_same(got, {name: EVERYTHING[name] for name in ("INT8", "BOOL")})
    with pytest.raises(InferenceServerException, match=r"no output named 'x'.*output-0"):
        triton_infer(api, zoo, "corner", PIXELS, outputs=[api.InferRequestedOutput("x")])


@both_apis
def test_versions(zoo, api):
    assert_same(arrays(triton_infer(api, zoo, "corner", PIXELS, model_version="1")), CORNERS)
    with pytest.raises(InferenceServerException, match="no version '2'; it has 1") as caught:
        triton_infer(api, zoo, "corner", PIXELS, model_version="2")
    assert caught.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_versions_in_paths(zoo):
    for route in ("", "/ready", "/config"):
        plain = ok(zoo.http.get(f"/v2/models/corner{route}"))
        assert ok(zoo.http.get(f"/v2/models/corner/versions/1{route}")) == plain
        refusal(zoo.http.get(f"/v2/models/corner/versions/2{route}"), 404)


def test_a_reply_has_the_requests_id_or_a_new_one(zoo):
    reply = ok(zoo.http.post(CORNER, content=wire.json_request(PIXELS, id="[7]")))
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("[7]", "corner", "1")
    assert ok(zoo.http.post(CORNER, content=wire.json_request(PIXELS)))["id"]


@pytest.mark.parametrize("shape", [[], [1], [1, 1]])
def test_one_image_has_any_shape_and_any_name(zoo, shape):
    tensor = {"name": "x", "datatype": "BYTES", "shape": shape, "data": [b64(png((0, 0, 0)))]}
    (output,) = ok(zoo.http.post(CORNER, json={"inputs": [tensor]}))["outputs"]
    assert output["shape"] == [1, 3]
    assert output["data"][0] == pytest.approx(-0.485 / 0.229)


@both_apis
def test_classification_without_labels(zoo, api):
    outputs = [api.InferRequestedOutput("output-0", class_count=2)]
    classes = triton_infer(api, zoo, "corner", PIXELS, outputs=outputs).as_numpy("output-0")
    assert classes.tolist() == [[b"8.000000:2", b"4.000000:1"], [b"20.000000:2", b"16.000000:1"]]


def test_model_config_without_a_batch(zoo):
    config = ok(zoo.http.get("/v2/models/above/config"))
    assert config["max_batch_size"] == 0
    assert [(i["name"], i["dims"]) for i in config["input"]] == [("values", [-1]), ("limit", [])]
    with triton_grpc.InferenceServerClient(zoo.grpc_host) as client:
        inputs = client.get_model_config("echo", as_json=True)["config"]["input"]
    expected = [f"TYPE_{name}".replace("BYTES", "STRING") for name in NUMPY]
    assert sorted(tensor["data_type"] for tensor in inputs) == sorted(expected)


def test_v1_names_several_inputs_and_outputs(zoo):
    def predict(body):
        return zoo.http.post("/v1/models/tinted:predict", json=body)

    red, blue = ({"b64": b64(png(colour))} for colour in ((255, 0, 0), (0, 0, 255)))
    expected = [{"colour": [2, 0, 0], "brightest": 0}, {"colour": [0, 0, 3], "brightest": 2}]
    rows = {"instances": [{"image": red, "gain": 2}, {"gain": 3, "image": blue}]}
    assert ok(predict(rows))["predictions"] == expected
    columns = {"inputs": {"image": [red, blue], "gain": [2, 3]}}
    assert ok(predict(columns))["predictions"] == expected
    assert "expected keys ['image', 'gain']" in refusal(predict({"instances": [{"image": red}]}))
    fraction = {"instances": [{"image": red, "gain": 1.7}]}
    assert "expected INT64, got 1.7" in refusal(predict(fraction))
