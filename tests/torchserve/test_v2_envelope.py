"""What TorchServe's v2 callers send reaches a handler as the `ts` package's envelope gives it."""

import copy
import json
import struct
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from ts.torch_handler.request_envelope.kservev2 import KServev2Envelope

from tests.released.conftest import released, released_tree  # noqa: F401
from tests.support.requests import b64, ok, png, v2_binary, v2_grpc
from tests.support.services import HOPS, every_front, running, transformer_for
from tests.torchserve.archives import by_hand

pytestmark = pytest.mark.warm_starts
HANDLERS = {
    "echo": "return {k: v.hex() if isinstance(v, bytearray) else v for k, v in row.items()}",
    "vector": "return sum(row['data'])",
    "matrix": "return [sum(values) for values in row['data']]",
    "file": "return row['body'].hex()",
}
RED = png("red")
DIGIT = np.linspace(0, 1, 784).round(4).reshape(1, 28, 28)
CONTENTS = {"FP32": "fp32_contents", "INT64": "int64_contents", "BYTES": "bytes_contents"}


def tensor(datatype, shape, data, name="input-0"):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


GREY = tensor("FP32", [1, 28, 28], DIGIT.ravel().tolist())
FILE = tensor("BYTES", [-1], [b64(RED)], name="312a4eb0")
SAMPLES = {
    "grey": [GREY],
    "colour": [tensor("INT64", [3, 2, 2], list(range(12)))],
    "file": [FILE],
    "text": [tensor("BYTES", [-1], ["{not base64}"])],
    "two files": [FILE, FILE | {"name": "second"}],
    "no shared rows": [tensor("INT64", [2], [1, 2]), tensor("FP32", [], [0.5], name="limit")],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    code = "def one(row): {}\ndef handle(rows, context): return rows and list(map(one, rows))"
    return [
        f"--model={by_hand(folder / f'{name}.mar', {'h.py': code.format(body)})}"
        for name, body in HANDLERS.items()
    ]


@pytest.fixture(scope="module")
def fronts(models):
    with (
        running("predictor", *models, "--max-pixels", 10_000) as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, fronts):
    return fronts[request.param]


def by_envelope(inputs):
    envelope = KServev2Envelope(None)
    envelope.context = SimpleNamespace()
    return envelope.parse_input([{"body": {"inputs": copy.deepcopy(inputs)}}])


def post(front, model, inputs, **more):
    return front.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **more})


def by_rest(front, model, inputs, **more):
    (output,) = ok(post(front, model, inputs, **more))["outputs"]
    return output["data"]


def grpc_infer(front, **fields):
    with grpc.insecure_channel(front.grpc_host) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return stub.ModelInfer(service_pb2.ModelInferRequest(**fields))


def by_grpc(front, model, inputs):
    typed = copy.deepcopy(inputs)
    for each in typed:
        values = [v.encode() if isinstance(v, str) else v for v in each.pop("data")]
        each["contents"] = {CONTENTS[each["datatype"]]: values}
    return grpc_infer(front, model_name=model, inputs=typed).outputs[0].contents.bytes_contents


def parsed(texts):
    return list(map(json.loads, texts))


@pytest.mark.parametrize("send", [by_rest, by_grpc])
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_handler_gets_the_envelopes_rows(front, send, sample):
    assert parsed(send(front, "echo", SAMPLES[sample])) == by_envelope(SAMPLES[sample])


@pytest.mark.parametrize("send", [v2_binary, v2_grpc])
def test_binary_tensors(front, send):
    assert parsed(send(front, "echo", DIGIT.astype(np.float32))) == by_envelope([GREY])


def test_raw_files_of_no_stated_number_stay_bytes(front):
    inputs = [{"name": "x", "datatype": "BYTES", "shape": [-1]}]
    raw = (struct.pack("<I", len(RED)) + RED) * 2
    reply = grpc_infer(front, model_name="echo", inputs=inputs, raw_input_contents=[raw])
    assert list(reply.outputs[0].shape) == [2]
    assert reply.raw_output_contents[0].count(RED.hex().encode()) == 2
    with pytest.raises(grpc.RpcError, match="element 1 runs past"):
        grpc_infer(front, model_name="echo", inputs=inputs, raw_input_contents=[raw[:-1]])


def test_batches_stay_batches(front):
    def values(*sent):
        return [row["body"] for row in parsed(by_rest(front, "echo", [tensor(*sent)]))]

    for shape in ([2], [2, 1]):
        assert values("BYTES", shape, [b64(RED)] * 2) == [RED.hex()] * 2
    assert values("BYTES", [1], [b64(RED)]) == [RED.hex()]
    assert values("FP32", [1, 1, 28, 28], GREY["data"]) == [DIGIT.tolist()]
    assert values("INT64", [1, 2], [1, 2]) == [[1, 2]]
    assert values("INT64", [2, 1, 1], [1, 2]) == [[[1]], [[2]]]


def test_a_handler_that_fails_on_one_form_gets_the_other(front):
    assert parsed(by_rest(front, "vector", [tensor("INT64", [3], [1, 2, 3])])) == [6]
    assert parsed(by_rest(front, "matrix", [tensor("INT64", [1, 2, 2], [1, 2, 3, 4])])) == [[3, 7]]
    assert by_rest(front, "file", [FILE]) == [RED.hex()]
    neither = post(front, "file", [GREY])
    assert neither.status_code == 500
    assert "KeyError: 'body'" in neither.json()["error"]


def test_limits_hold(front):
    assert post(front, "echo", [FILE | {"data": [b64(png("red", (101, 100)))]}]).status_code == 413
    assert post(front, "echo", [FILE | {"data": ["a"] * 257}]).status_code == 413
    assert post(front, "echo", [FILE | {"data": []}]).status_code == 400


def test_answers_are_json_and_options_are_not_read(front):
    named = {"outputs": [{"name": "answers"}], "parameters": {"top_k": "all"}}
    assert parsed(by_rest(front, "file", [FILE], **named)) == [RED.hex()]


def test_other_models_take_files_of_no_stated_number(tiny_fronts):
    for front in tiny_fronts.values():
        assert np.argmax(by_rest(front, "tiny", [FILE])) == 0


def test_a_released_predictor_takes_these_rows(models, released):  # noqa: F811
    with (
        running("predictor", *models, env=released) as predictor,
        transformer_for(predictor, "grpc-v2") as front,
    ):
        (row,) = parsed(by_rest(front, "echo", [GREY]))
    assert row.items() >= by_envelope([GREY])[0].items()
