"""Every datatype and shape survives every codec, and agrees with tritonclient's."""

import json
import math

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from pixrelay.model.contract import TensorSpec
from pixrelay.protocol import grpc_v2, jsontext, v1, v2
from pixrelay.protocol.request import Request, RequestedOutput
from tests.protocol import wire
from tests.protocol.wire import NUMPY, TYPED_FIELDS, assert_same

# The examples are small already, and shrinking a failure would take minutes.
seeded = settings(
    derandomize=True,
    max_examples=15,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
every_datatype = pytest.mark.parametrize("datatype", NUMPY)

SHAPES = st.lists(st.integers(0, 3), max_size=4).map(tuple)
# Every example also has these, so that no seed can miss them.
CORNERS = {"scalar": (), "empty": (0,), "no columns": (2, 0), "one": (1, 1)}
HEAD = {"model_name": "m", "id": "1"}


@st.composite
def arrays(draw, datatype, shape, for_json):
    """Any bits; for JSON, only finite numbers and UTF-8."""
    size = math.prod(shape)
    if datatype == "BYTES":
        element = st.text(max_size=4).map(str.encode) if for_json else st.binary(max_size=6)
        return np.fromiter((draw(element) for _ in range(size)), object).reshape(shape)
    length = size * np.dtype(NUMPY[datatype]).itemsize
    data = draw(st.binary(min_size=length, max_size=length))
    if datatype == "BOOL":
        return (np.frombuffer(data, np.uint8) % 2 == 1).reshape(shape)
    flat = np.frombuffer(data, NUMPY[datatype]).copy()
    if for_json:
        with np.errstate(invalid="ignore"):
            flat[~np.isfinite(flat)] = 0
    return flat.reshape(shape)


def draw_tensors(data, datatype, for_json=False):
    shapes = {"any": data.draw(SHAPES), **CORNERS}
    tensors = {name: data.draw(arrays(datatype, s, for_json)) for name, s in shapes.items()}
    return tensors | {"transposed": tensors["any"].T}


def text(length):
    return None if length is None else str(length)


def grpc_request(data):
    return grpc_v2.decode_request(grpc_v2.split_request(data))


@every_datatype
@seeded
@given(data=st.data())
def test_rest_binary(datatype, data):
    tensors = draw_tensors(data, datatype)
    body, length = v2.encode_request(tensors, as_binary=True)
    request = v2.decode_request(body, text(length))
    assert_same(request.inputs, tensors)
    reply, reply_length = v2.encode_response(HEAD, tensors, request)
    assert_same(v2.decode_response(reply, text(reply_length)), tensors)

    their_body, their_length = wire.triton_body(tensors)
    assert their_body[their_length:] == body[length:]
    assert_same(v2.decode_request(their_body, text(their_length)).inputs, tensors)
    result = tritonclient.http.InferenceServerClient.parse_response_body(
        reply, header_length=reply_length
    )
    # tritonclient makes every empty binary output FP64.
    filled = {name: array for name, array in tensors.items() if array.size}
    assert_same({name: result.as_numpy(name) for name in filled}, filled)


@every_datatype
@seeded
@given(data=st.data())
def test_rest_json(datatype, data):
    tensors = draw_tensors(data, datatype, for_json=True)
    reply, length = v2.encode_response(HEAD, tensors, Request({}))
    assert length is None
    assert_same(v2.decode_response(reply, None), tensors)
    for output in json.loads(reply)["outputs"]:
        values = [v.encode() if datatype == "BYTES" else v for v in output["data"]]
        read = np.array(values, NUMPY[datatype]).reshape(output["shape"])
        assert_same({"": read}, {"": tensors[output["name"]]})

    narrow = datatype in ("FP16", "BF16")
    sent = v2.decode_request(*v2.encode_request(tensors, as_binary=False)).inputs
    assert_same(sent, {k: a.astype(np.float32) if narrow else a for k, a in tensors.items()})
    if datatype != "BF16":  # tritonclient sends it as bytes only
        body, _ = wire.triton_body(tensors, as_json=tensors)
        assert_same(v2.decode_request(body, None).inputs, tensors)
    if datatype != "BYTES":
        assert_same(v2.decode_request(wire.json_request(tensors), None).inputs, tensors)


@seeded
@given(data=st.data())
def test_rest_mixes_json_and_binary(data):
    tensors = {name: data.draw(arrays(name, data.draw(SHAPES), True)) for name in TYPED_FIELDS}
    as_json = data.draw(st.sets(st.sampled_from(list(tensors))))
    body, length = wire.triton_body(tensors, as_json)
    assert_same(v2.decode_request(body, text(length)).inputs, tensors)
    wanted = {name: RequestedOutput(binary=name not in as_json) for name in tensors}
    reply, length = v2.encode_response(HEAD, tensors, Request({}, wanted))
    assert {o["name"] for o in json.loads(reply[:length])["outputs"] if "data" in o} == as_json
    assert_same(v2.decode_response(reply, text(length)), tensors)


@every_datatype
@seeded
@given(data=st.data())
def test_grpc_raw(datatype, data):
    tensors = draw_tensors(data, datatype)
    ours = grpc_v2.encode_request("m", "2", tensors)
    name, version, request = grpc_request(ours)
    assert (name, version, request.binary) == ("m", "2", True)
    assert_same(request.inputs, tensors)
    reply = grpc_v2.encode_response(HEAD, tensors, request)
    assert_same(grpc_v2.decode_response(reply), tensors)

    theirs = service_pb2.ModelInferRequest(model_name="m", model_version="2")
    for tensor in wire.triton_inputs(tritonclient.grpc, tensors):
        theirs.inputs.append(tensor._get_tensor())
        theirs.raw_input_contents.append(tensor._get_content())
    assert service_pb2.ModelInferRequest.FromString(ours) == theirs
    assert_same(grpc_request(theirs.SerializeToString())[2].inputs, tensors)
    result = tritonclient.grpc.InferResult(service_pb2.ModelInferResponse.FromString(reply))
    filled = {name: array for name, array in tensors.items() if array.size}
    assert_same({name: result.as_numpy(name) for name in filled}, filled)


@pytest.mark.parametrize("datatype", TYPED_FIELDS)
@seeded
@given(data=st.data())
def test_grpc_typed(datatype, data):
    tensors = draw_tensors(data, datatype, for_json=datatype.startswith("FP"))
    _, _, request = grpc_request(wire.typed_request("m", tensors).SerializeToString())
    assert_same(request.inputs, tensors)
    reply = grpc_v2.encode_response(HEAD, tensors, request)
    assert_same(grpc_v2.decode_response(reply), tensors)
    assert_same(wire.typed_arrays(service_pb2.ModelInferResponse.FromString(reply)), tensors)


@every_datatype
@seeded
@given(data=st.data())
def test_v1_with_the_models_specs(datatype, data):
    """v1 states no datatype or shape, so the specs must restore both."""
    tensors = draw_tensors(data, datatype, for_json=datatype != "BYTES")
    rows = {name: data.draw(arrays(datatype, (2, 3), datatype != "BYTES")) for name in "ab"}
    for group in (tensors, rows, *({name: array} for name, array in tensors.items())):
        specs = [TensorSpec(datatype, array.shape, name=name) for name, array in group.items()]
        reply = jsontext.dumps({"predictions": v1.rows_of(group)})
        assert_same(v1.decode_response(reply, specs), group)
        sent, _ = v1.decode_request(v1.encode_request(group), specs)
        (name, first), *others = group.items()
        if datatype == "BYTES" and not others and first.size and first.shape[1:] in ((), (1,)):
            group = {name: first.reshape(-1)}  # a list of payloads, which the pipeline fits
        assert_same(sent, group)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | st.sampled_from(["", "[", "a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
) | st.recursive(st.integers(0, 9), lambda inner: st.lists(inner, min_size=1, max_size=2))


@settings(seeded, max_examples=300)
@given(JSON)
def test_reading_arrays_fast_never_changes_a_document(value):
    assert json.loads(jsontext.dumps(jsontext.loads(json.dumps(value).encode()))) == value
