"""Valid requests for the fuzzer to start from, and the words that it may splice into them."""

import base64
import gzip
import json
import zlib

import numpy as np

from fuzz import targets
from pixrelay.protocol import grpc_v2, v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.request import Request
from pixrelay.tensors import DTYPES

WORDS = [
    *DTYPES,
    *(f'"{key}":' for key in ("instances", "inputs", "outputs", "name", "shape", "datatype")),
    *(f'"{key}":' for key in ("data", "parameters", "id", "b64", "image", "a", "b", "timeout")),
    *(f'"{key}":' for key in ("binary_data_size", "binary_data", "classification")),
    *("true", "null", "NaN", "[]", "[[", "]]", "{}", '""', "-1", "0,", "1e39", "0.5", "\\u0000"),
    *("9223372036854775807", "18446744073709551615", "4294967296", "1000000", "\\ud800"),
    *("data:image/png;base64,", "http://", "filename=", "boundary=", "\r\n\r\n"),
]

_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_B64 = base64.b64encode(_PNG).decode()
_UPLOAD = (
    b'--x\r\nContent-Disposition: form-data; name="note"\r\n\r\nhello\r\n'
    b'--x\r\nContent-Disposition: form-data; name="f"; filename="a.png"\r\n'
    b"Content-Type: image/png\r\n\r\n%b\r\n--x--\r\n" % _PNG
)


def seeds():
    for parser, model, body in _requests():
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        yield bytes([targets.PARSERS.index(parser), model]) + body


def _requests():
    row = np.zeros((3, 2, 2)).tolist()
    for instance in ({"image": {"b64": _B64}}, {"data": _B64}, _B64, {"data": row}, row):
        yield targets.v1_json, 1, {"instances": [instance, instance]}
    yield targets.v1_json, 2, {"instances": [{"a": [1, 0.5], "b": 7}]}
    yield targets.v1_json, 3, {"inputs": {"a": [["text"]], "b": True}}
    yield targets.v1_json, 0, {"instances": [[["x", "y"]], [["z", {"k": 1}]]]}
    yield targets.bare, 0, [[1, 2], [3, 4.5]]
    yield targets.bare, 1, {"image": _B64}
    yield targets.v2_raw, 1, bytes(48)
    yield targets.base64, 1, f"data:image/png;base64,{_B64}".encode()
    yield targets.multipart, 1, b"multipart/form-data; boundary=x" + targets.SEPARATOR + _UPLOAD
    for datatype, dtype in DTYPES.items():
        yield from _v2_requests(np.full((2, 2), b"ab" if datatype == "BYTES" else 1, dtype))
    text, _ = v2.encode_request({"a": np.ones(3, np.int8)}, as_binary=False)
    for packed in (gzip.compress(text), zlib.compress(text)):
        yield targets.compressed, 0, packed
    options = {"binary_data": True, "classification": 2}
    extras = {"id": "x", "parameters": {"timeout": 5}}
    outputs = [{"name": "a", "parameters": options}]
    yield targets.v2_json, 0, {**json.loads(text), **extras, "outputs": outputs}


def _v2_requests(array):
    tensors = {"a": array}
    yield targets.v2_json, 0, v2.encode_request(tensors, as_binary=False)[0]
    body, length = v2.encode_request(tensors, as_binary=True)
    yield targets.v2_binary, 0, body[:length] + targets.SEPARATOR + body[length:]
    yield targets.v2_any_header, 0, b"%d%b%b" % (length, targets.SEPARATOR, body)
    yield targets.grpc, 0, grpc_v2.encode_request("m", "1", tensors)
    if array.dtype.name not in ("float16", "bfloat16"):
        reply = grpc_v2.encode_response({}, tensors, Request({}))
        (typed,) = pb.ModelInferResponse.FromString(reply).outputs
        request = pb.ModelInferRequest(parameters={"timeout": {"int64_param": 5}})
        request.inputs.add().ParseFromString(typed.SerializeToString())
        if array.dtype != object:
            request.outputs.add(name="a", parameters={"classification": {"int64_param": 1}})
        yield targets.grpc, 0, request.SerializeToString()
