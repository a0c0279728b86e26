"""Requests as people send them, and what they are told when one is wrong."""

import base64
import gzip
import json
import socket

import grpc
import httpx
import numpy as np
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.protocol import wire
from tests.protocol.wire import LENGTH, refusal
from tests.support.requests import b64, ok, png, v1_raw, v2_binary, v2_grpc, v2_json

V1, V2 = "/v1/models/tiny:predict", "/v2/models/tiny/infer"
RED, BLUE = png((255, 0, 0)), png((0, 0, 255))
CONTENT_TYPES = [
    None,
    "application/x-www-form-urlencoded",
    "application/octet-stream",
    "application/json; charset=utf-8",
    "text/plain",
    "image/png",
    "multipart/form-data",
    "multipart/form-data; boundary=wrong",
]


@pytest.fixture(params=["predictor", "grpc-v2"])
def service(request, tiny_fronts):
    """For what a request's reader alone decides, and no hop can change."""
    return tiny_fronts[request.param]


def post(front, path, body, content_type=None):
    headers = {"content-type": content_type} if content_type else {}
    return front.http.post(path, content=body, headers=headers)


def labels(response):
    return [answer[0]["label"] for answer in ok(response)["predictions"]]


def indexes(response):
    (output,) = ok(response)["outputs"]
    return np.reshape(output["data"], output["shape"]).argmax(1).tolist()


def upload(*fields):
    return httpx.Request("POST", "http://127.0.0.1", files=fields).read()


def test_one_jpeg_gets_one_answer(front, tiny_fronts, coffee):
    image = np.array([coffee], object)
    expected = v2_grpc(tiny_fronts["predictor"], "tiny", image)
    typed = wire.grpc_infer(front, wire.typed_request("tiny", {"image": image}))
    answers = [
        *(send(front, "tiny", image) for send in (v2_json, v2_binary, v2_grpc)),
        v2_grpc(front, "tiny", np.array([base64.b64encode(coffee)], object)),
        wire.typed_arrays(typed)["output-0"],
        [ok(post(front, V2, coffee))["outputs"][0]["data"]],
    ]
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-4)
    assert v1_raw(front, "tiny", coffee)[0][0]["index"] == expected.argmax()


@pytest.mark.parametrize("content_type", CONTENT_TYPES)
def test_a_body_is_judged_by_its_content(service, content_type):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [b64(BLUE)]}
    for body in (BLUE, b64(BLUE), upload(("file", BLUE))):
        assert labels(post(service, V1, body, content_type)) == ["blue"]
        assert indexes(post(service, V2, body, content_type)) == [2]
    assert labels(post(service, V1, json.dumps({"instances": [b64(BLUE)]}), content_type)) == [
        "blue"
    ]
    assert indexes(post(service, V2, json.dumps({"inputs": [tensor]}), content_type)) == [2]


def test_an_upload_keeps_its_order_and_ignores_other_fields(service):
    body = upload(
        ("note", (None, "hello")),
        ("a", ("r\u00f6d.png", RED, "application/octet-stream")),
        ("left-alone", ("none", b"")),
        ("a", (None, BLUE)),
        ("encoded", (None, b64(RED))),
    )
    assert labels(post(service, V1, body)) == ["red", "blue", "red"]
    assert indexes(post(service, V2, body)) == [0, 2, 0]
    assert "no closing boundary" in refusal(post(service, V1, body[:-20]))
    broken = upload(("a", RED), ("b", b"<!DOCTYPE html>"))
    assert refusal(post(service, V1, broken)).startswith("instances[1]: not an image")


def test_a_content_type_that_is_not_ascii(service):
    headers = {"content-type": b"multipart/form-data; \x9aboundary=x"}
    body = b"a preamble\r\n" + upload(("a", RED))
    assert "multipart" in refusal(service.http.post(V1, content=body, headers=headers))


def test_every_image_instance(front):
    text = b64(RED)
    forms = [{"image": {"b64": text}}, {"b64": text}, {"data": text}, text, {"image": text}]
    forms += [{"image_bytes": {"b64": text}, "key": "1"}, {"id": 7, "photo": {"b64": text}}]
    assert labels(front.http.post(V1, json={"instances": forms})) == ["red"] * len(forms)
    assert labels(front.http.post(V1, json={"inputs": [[text]], "other": 1})) == ["red"]


def test_a_lone_input_goes_by_any_name(front):
    images, white = [{"b64": b64(RED)}, b64(BLUE)], np.full((3, 224, 224), 2).tolist()
    for key in ("inputs", "instances"):
        assert labels(front.http.post(V1, json={key: {"image": images}})) == ["red", "blue"]
    assert labels(front.http.post(V1, json={"instances": [{"photo": b64(RED)}]})) == ["red"]
    for body in ({"inputs": {"pixels": [white]}}, {"instances": [{"pixels": white}]}):
        assert np.argmax(ok(front.http.post(V1, json=body))["predictions"], 1).tolist() == [7]
    for body in ({"photo": b64(RED)}, {"photo": images[:1]}, {"instances": {"photo": images[:1]}}):
        assert ok(front.http.post("/serve/tiny", json=body))[0]["label"] == "red"


@pytest.mark.parametrize("path", ["/v1/models/{}:predict", "/serve/{}", "/predictions/{}"])
@pytest.mark.parametrize("body", [b"", b"values=1&limit=2", RED], ids=["empty", "form", "image"])
def test_several_inputs_need_json(zoo, path, body):
    for model, names in (("above", ["values", "limit"]), ("tinted", ["image", "gain"])):
        message = refusal(post(zoo, path.format(model), body))
        assert message.startswith("not valid JSON")
        assert message.endswith(f"send the inputs {names} by name")
        assert ("a photo alone is not enough" in message) == (body == RED)


def test_every_tensor_instance(front):
    whole, fractions = np.zeros((3, 224, 224), int), np.full((3, 224, 224), 0.5)
    expected = v2_grpc(front, "tiny", np.array([whole, fractions], np.float32))
    forms = [{"data": whole.tolist(), "key": "[a]"}, fractions.tolist()]
    rows = ok(front.http.post(V1, json={"instances": forms}))["predictions"]
    np.testing.assert_allclose(rows, expected, atol=1e-4)


@pytest.mark.parametrize(
    "encode",
    [
        lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: b64(data + b"\0" * ((1 - len(data)) % 3)).rstrip("="),
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: f"data:image/jpeg;base64,{b64(data)}",
    ],
    ids=["line breaks", "no padding", "url-safe", "data uri"],
)
def test_any_base64(service, coffee, encode):
    text = encode(coffee)
    reply = service.http.post(V1, json={"instances": [{"b64": text}, {"data": text}, text]})
    assert labels(reply) == labels(post(service, V1, coffee)) * 3
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [text]}
    assert indexes(service.http.post(V2, json={"inputs": [tensor]})) == indexes(
        post(service, V2, coffee)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(service, encoding):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [b64(BLUE)]}
    assert labels(post(service, V1, json.dumps({"instances": [b64(RED)]}).encode(encoding))) == [
        "red"
    ]
    assert indexes(post(service, V2, json.dumps({"inputs": [tensor]}).encode(encoding))) == [2]


def test_a_compressed_image_on_v1(service):
    reply = service.http.post(V1, content=gzip.compress(RED), headers={"content-encoding": "gzip"})
    assert labels(reply) == ["red"]


@pytest.mark.parametrize("path", [V1, V2])
def test_curl_data_is_told_to_use_data_binary(service, coffee, path):
    for image in (RED, coffee):
        assert "--data-binary" in refusal(post(service, path, image.translate(None, b"\r\n\0")))


def test_a_wrong_header_length_names_the_header_and_both_sizes(service):
    body, length = wire.triton_body({"image": np.array([RED], object)})
    for given in (None, length - 1, length + 1, len(body), len(body) + 1, "-1", "many"):
        headers = {} if given is None else {LENGTH: str(given)}
        message = refusal(service.http.post(V2, content=body, headers=headers))
        assert all(str(part) in message for part in (LENGTH, given or "missing", len(body)))
    for wrong in (body[:-1], body + b"x"):
        message = refusal(service.http.post(V2, content=wrong, headers={LENGTH: str(length)}))
        assert f"{LENGTH} is {length} and the body has {len(wrong)} bytes" in message


def test_an_hwc_tensor_is_told_both_shapes(front):
    hwc = np.zeros((1, 224, 224, 3), np.float32)
    both = "input 'input-0': expected FP32 [-1, 3, 224, 224], got FP32 [1, 224, 224, 3]"
    assert refusal(front.http.post(V1, json={"instances": hwc.tolist()})) == both
    with pytest.raises(grpc.RpcError) as caught:
        wire.grpc_infer(front, wire.typed_request("tiny", {"x": hwc}))
    assert (caught.value.code(), caught.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, both)


def test_a_url_is_refused_and_never_fetched(service):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/cat.jpg"
        for instance in (url, {"b64": url}, {"data": url}, {"image": url}):
            message = refusal(service.http.post(V1, json={"instances": [b64(RED), instance]}))
            assert message.startswith("instances[1]: got a URL")
        assert "got a URL" in refusal(post(service, V2, url))
        assert "expected" in refusal(service.http.post(V1, json={"instances": [{"url": url}]}))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (V1, "", "the image is empty"),
        (V2, "", "not valid JSON"),
        (V1, '{"instances": [1,\n2,]}', "line 2"),
        (V1, '{"instances": [[NaN]]}', "JSON has no NaN"),
        (V1, '{"image": [1, 2]}', 'expected {"instances": [...]}, got {"image":[1,2]}'),
        (V1, '{"instances": []}', "expected at least one"),
        (V1, '{"instances": [null]}', "instances[0]: expected numbers, got null"),
        (V1, '{"instances": [[1, true]]}', "instances[0]: expected numbers, got true"),
        (V1, '{"instances": [["1.5"]]}', "instances[0]: expected numbers, got '1.5'"),
        (V1, '{"instances": [[1], [1, 2]]}', "instances[1]: expected shape [1] like the first"),
        (V1, '{"instances": [{"b64": "!"}]}', "instances[0]: not valid base64"),
        (V1 + "?top_k=0", RED, "top_k: expected a whole number from 1"),
        (V2, '{"instances": [1]}', "inputs: expected an array, got nothing"),
    ],
)
def test_a_bad_body_is_told_why(service, path, body, message):
    assert message in refusal(post(service, path, body))


def test_an_unknown_model(front):
    for path in ("/v1/models/nope:predict", "/v2/models/nope/infer"):
        assert "no model named 'nope'" in refusal(post(front, path, RED), 404)
    for path in ("/v1/models/nope", "/v2/models/nope", "/v2/models/nope/ready"):
        refusal(front.http.get(path), 404)
    with pytest.raises(grpc.RpcError) as caught:
        wire.grpc_infer(front, wire.typed_request("nope", {"x": np.ones(1)}))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_top_k_and_crops(front):
    reply = ok(post(front, V1 + "?top_k=99&crops=true", upload(("a", RED), ("b", BLUE))))
    assert [len(answer) for answer in reply["predictions"]] == [8, 8]
    assert sum(entry["score"] for entry in reply["predictions"][0]) == pytest.approx(1)
    crops = [base64.b64decode(crop) for crop in reply["crops"]]
    assert [labels(post(front, V1, crop)) for crop in crops] == [["red"], ["blue"]]


def test_the_recipe_and_labels_are_published(front):
    properties = ok(front.http.get("/v2/models/tiny"))["properties"]
    assert properties["task"] == "classification"
    assert json.loads(properties["labels"])[:2] == ["red", "green"]
    assert json.loads(properties["recipe"])["size"] == [224, 224]


def test_grpc_health(service):
    with grpc.insecure_channel(service.grpc_host) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        for name in ("", "inference.GRPCInferenceService", "liveness"):
            request = health_pb2.HealthCheckRequest(service=name)
            for reply in (stub.Check(request), next(stub.Watch(request))):
                assert reply.status == reply.SERVING
        with pytest.raises(grpc.RpcError) as caught:
            stub.Check(health_pb2.HealthCheckRequest(service="other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_is_enough_to_make_a_call(service):
    with grpc.insecure_channel(service.grpc_host) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        assert set(services) == {"inference.GRPCInferenceService", "grpc.health.v1.Health"}
        method = services["inference.GRPCInferenceService"].methods_by_name["ModelMetadata"]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelMetadata")
        metadata = reply.FromString(call(request(name="tiny").SerializeToString()))
    assert metadata.inputs[0].shape == [-1, 3, 224, 224]
