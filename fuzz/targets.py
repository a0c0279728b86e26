"""One input through one request parser, the contract check and the reply encoders.

Byte 0 chooses the parser and byte 1 the model. Anything raised from `check` is a finding.
"""

import json

import numpy as np

from pixrelay.errors import BadInputError, PixrelayError
from pixrelay.fronts.http.body import inflated
from pixrelay.fronts.outputs import triton_classes
from pixrelay.imaging.payload import decode_base64, image_file, unwrap_base64
from pixrelay.model.contract import TensorSpec, conform_inputs
from pixrelay.protocol import grpc_v2, jsontext, v1, v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.multipart import is_multipart, multipart_parts, uploaded_files
from pixrelay.protocol.request import Request
from pixrelay.tensors import DTYPES, bytes_tensor

SEPARATOR = b"\x1e"  # between a header's value and the body
MODELS = [
    (),
    (TensorSpec("FP32", [-1, 3, 2, 2], name="a"),),
    (TensorSpec("FP16", [-1, 2], name="a"), TensorSpec("INT64", [-1], name="b")),
    (TensorSpec("BYTES", [-1, 1], name="a"), TensorSpec("BOOL", [], name="b")),
    (TensorSpec("INT16", [-1, 0, -1], name="a"),),
    *(
        (TensorSpec(datatype, [-1], name="a", enforce_dtype=False, enforce_shape=False),)
        for datatype in DTYPES
    ),
]


def _json(body):
    """Reading arrays the fast way must give what the standard library reads."""
    value = jsontext.loads(body)
    if isinstance(value, np.ndarray):
        expected = np.array(json.loads(body), value.dtype)
        assert np.array_equal(value, expected), (value, expected)
    return value


def v1_json(body, specs):
    inputs, _ = v1.decode_request(body, specs)
    _json(body)  # the short cut too must take nothing but JSON
    return Request(inputs)


def bare(body, specs):
    if jsontext.looks_like_json(body):
        _json(body)
    return Request(v1.decode_bare(body, specs)[0])


def v2_json(body, specs):
    return v2.decode_request(body, None)


def v2_binary(body, specs):
    """The header is right, so that mutations reach the tensors."""
    text, _, tensors = body.partition(SEPARATOR)
    return v2.decode_request(text + tensors, str(len(text)))


def v2_any_header(body, specs):
    header, _, body = body.partition(SEPARATOR)
    return v2.decode_request(body, header.decode(errors="replace"))


def v2_raw(body, specs):
    return v2.decode_raw_request(body, specs)


def grpc(body, specs):
    split = grpc_v2.split_request(body)
    _, _, request = grpc_v2.decode_request(split)
    try:
        whole = grpc_v2.parse(pb.ModelInferRequest, body)
    except BadInputError:
        return request  # protobuf is stricter about lengths with needless bytes
    assert list(whole.raw_input_contents) == list(map(bytes, split.raw))
    return request


def multipart(body, specs):
    header, _, body = body.partition(SEPARATOR)
    content_type = header.decode(errors="replace")
    if is_multipart(body, content_type):
        files = uploaded_files(multipart_parts(body, content_type, max_images=2))
        return Request({"a": bytes_tensor(files)})
    return None


def compressed(body, specs):
    return v2_json(b"".join(inflated(body, limit=1 << 16)), specs)


def base64(body, specs):
    unwrap_base64(body)
    return Request({"a": bytes_tensor([decode_base64(body)])})


PARSERS = [
    *(v1_json, bare, v2_json, v2_binary, v2_any_header, v2_raw),
    *(grpc, multipart, compressed, base64),
]


def check(data):
    """Whether the input got an answer, and not a refusal."""
    if len(data) < 2:
        return False
    parser, specs = PARSERS[data[0] % len(PARSERS)], MODELS[data[1] % len(MODELS)]
    try:
        if (request := parser(data[2:], specs)) is None:
            return False
        _answer(request, specs)
    except PixrelayError as error:
        assert 400 <= error.http_status < 500, error
        assert len(jsontext.dumps(str(error))) < 10_000, "a message that echoes the request"
        return False
    return True


def _answer(request, specs):
    """As a model that returns its inputs would."""
    first = next(iter(request.inputs.values()))
    if specs == MODELS[1] and first.dtype == object:
        for payload in first.flat:
            image_file(payload)
        return
    tensors = conform_inputs(request.inputs, specs)
    v1.encode_request(tensors)
    v2.encode_request(tensors, as_binary=False)
    for name, wanted in request.outputs.items():
        if wanted.classes and name in tensors:
            tensors[name] = triton_classes(tensors[name], ("cat",), wanted.classes)
    jsontext.dumps(v1.rows_of(tensors))
    v2.encode_response({"id": request.id}, tensors, request)
    grpc_v2.encode_response({"id": request.id}, tensors, request)
