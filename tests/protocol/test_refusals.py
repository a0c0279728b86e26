"""What the codecs refuse, where accepting would change a value or cost without bound."""

import gzip
import json

import numpy as np
import pytest

from fuzz import seeds, targets
from pixrelay.errors import BadInputError, LimitError
from pixrelay.fronts.http.body import inflated
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol import grpc_v2, jsontext, v1, v2
from pixrelay.protocol import inference_pb2 as pb


def decode_json(**tensor):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], **tensor}]})
    return v2.decode_request(body.encode(), None).inputs["x"]


def decode_grpc(data):
    return grpc_v2.decode_request(grpc_v2.split_request(data))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"data": [1]}, "needs 2 elements, got 1"),
        ({"data": [1, [2]]}, "rows of different lengths"),
        ({"data": [1, None]}, "got null"),
        ({"data": [1.5, True]}, "got true"),
        ({"data": [True, False]}, "expected FP32, got true or false"),
        ({"data": [[1, 2]] * 3, "shape": [2, 3]}, r"nested as \[3, 2\]"),
        ({"data": [1, 70000], "datatype": "FP16"}, "70000.0, which it can't hold"),
        ({"data": [1, 1.7], "datatype": "INT32"}, "1.7, which it can't hold"),
        ({"data": [1, -1], "datatype": "UINT64"}, "-1, which it can't hold"),
        ({"data": [1, 256], "datatype": "UINT8"}, "256, which it can't hold"),
        ({"data": [1, 2], "datatype": "BOOL"}, "2, which it can't hold"),
        ({"data": [0.0, 2**53 + 1], "datatype": "INT64"}, "too large to be exact"),
        ({"data": [1, 2], "datatype": "BYTES"}, r"expected strings, got \[1,2\]"),
        ({"data": [1, 2], "datatype": "FLOAT"}, "unknown datatype 'FLOAT'"),
        ({"data": [1, 2], "shape": [-1]}, "negative size"),
        ({"data": [1, 2], "shape": [2**40, 2**40]}, "got 2"),
        ({"data": [1, 2], "parameters": {"binary_data_size": 8}}, "both data and"),
        ({"data": [1, 2], "shape": [2.5]}, "whole numbers"),
        ({"data": [1, 2], "shape": [1e300] * 30}, "beyond INT64"),
        ({}, "neither data nor"),
    ],
)
def test_json_tensors(tensor, message):
    with pytest.raises(BadInputError, match=rf"^inputs\[0\]: .*{message}"):
        decode_json(**tensor)


@pytest.mark.parametrize(
    ("tensor", "raw", "message"),
    [
        ({"datatype": "INT8", "contents": {"int_contents": [128]}}, [], "128, which it can't"),
        ({"datatype": "FP32", "contents": {"fp64_contents": [1]}}, [], "belongs in fp32_contents"),
        ({"datatype": "FP16"}, [], "send it raw"),
        ({"datatype": "FP32"}, [b"123"], "needs 4 bytes, got 3"),
        ({"datatype": "FP32"}, [b"1234"] * 2, "1 inputs but 2 raw contents"),
        ({"datatype": "BYTES"}, [b"no prefix"], "4-byte little-endian length"),
    ],
)
def test_grpc_tensors(tensor, raw, message):
    request = pb.ModelInferRequest(inputs=[{"shape": [1], **tensor}], raw_input_contents=raw)
    with pytest.raises(BadInputError, match=message):
        decode_grpc(request.SerializeToString())


def test_a_shape_may_be_written_with_points():
    assert decode_json(data=[1, 2], shape=[1.0, 2.0]).shape == (1, 2)


def test_a_grpc_message_cut_anywhere():
    whole = grpc_v2.encode_request("m", "", {"x": np.ones(40, np.float32)})
    for length in range(len(whole)):
        with pytest.raises(BadInputError):
            decode_grpc(whole[:length])


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: jsontext.loads(b"[" * 33 + b"]" * 33),
        lambda: jsontext.loads(b"[" * 5000 + b"]" * 5000),
        lambda: jsontext.loads(b"[" + b"{}," * jsontext.MAX_VALUES + b"{}]"),
        lambda: decode_json(data=[], shape=[2**40, 0]),
        lambda: decode_json(data=[1], shape=[1] * 33),
        lambda: decode_grpc(b"\x2a\0" * (grpc_v2.MAX_FIELDS + 1)),
        lambda: list(inflated(gzip.compress(bytes(1001)), limit=1000)),
    ],
)
def test_a_small_request_cannot_cost_much(attempt):
    with pytest.raises(LimitError):
        attempt()


def test_a_bracket_in_a_string_keeps_arrays_on_the_fast_path():
    assert isinstance(jsontext.loads(b'{"id": "[1]", "data": [1, 2]}')["data"], np.ndarray)


def test_v1_rows_without_specs_are_fp32_if_any_has_a_fraction():
    document = b'{"instances": [{"data": [1]}, {"data": [0.5]}]}'
    assert v1.decode_request(document, ())[0]["input-0"].dtype == np.float32


@pytest.mark.parametrize("specs", [(), [TensorSpec("FP32", [-1, 2], name="scores")]])
def test_v1_predictions_that_are_not_numbers_pass_unchanged(specs):
    predictions = [{"label": "cat", "box": [1, 2.5]}, {"label": None, "box": []}]
    outputs = v1.decode_response(json.dumps({"predictions": predictions}).encode(), specs)
    assert jsontext.dumps(v1.rows_of(outputs)) == jsontext.dumps(predictions)


def test_the_fuzzer_starts_from_valid_requests_for_every_parser():
    accepted = [seed for seed in seeds.seeds() if targets.check(seed)]
    assert accepted == list(seeds.seeds())
    assert {seed[0] for seed in accepted} == set(range(len(targets.PARSERS)))
