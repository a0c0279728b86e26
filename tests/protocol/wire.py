"""Requests and replies made and read with tritonclient and the standard library alone."""

import json

import grpc
import ml_dtypes
import numpy as np
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc

LENGTH = "Inference-Header-Content-Length"
NUMPY = {
    "BOOL": np.bool_,
    **{
        f"{kind}{bits}": f"{kind}{bits}".lower()
        for kind in ("UINT", "INT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "BYTES": object,
}
TYPED_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **{name: f"{name.lower()}_contents" for name in ("UINT64", "INT64", "FP32", "FP64", "BYTES")},
}


def datatype(array):
    return next(name for name, dtype in NUMPY.items() if array.dtype == dtype)


def assert_same(got, expected):
    """Names, order, datatypes, shapes and bits."""
    assert list(got) == list(expected)
    for name, wanted in expected.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype == object:
            assert got[name].tolist() == wanted.tolist(), name
        else:
            assert got[name].tobytes() == wanted.tobytes(), (name, got[name], wanted)


def triton_inputs(api, tensors, as_json=()):
    return [
        api.InferInput(name, list(array.shape), datatype(array)).set_data_from_numpy(
            array, **({"binary_data": False} if name in as_json else {})
        )
        for name, array in tensors.items()
    ]


def triton_body(tensors, as_json=(), **options):
    """The body, and the length of its JSON if more follows."""
    inputs = triton_inputs(tritonclient.http, tensors, as_json)
    return tritonclient.http.InferenceServerClient.generate_request_body(inputs, **options)


def triton_infer(api, front, model, tensors, as_json=(), **options):
    address = front.host if api is tritonclient.http else front.grpc_host
    with api.InferenceServerClient(address) as client:
        return client.infer(model, triton_inputs(api, tensors, as_json), **options)


def arrays(result):
    response = result.get_response()
    if isinstance(response, dict):
        return {output["name"]: result.as_numpy(output["name"]) for output in response["outputs"]}
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


def json_request(tensors, **fields):
    inputs = [
        {"name": name, "datatype": datatype(array), "shape": array.shape, "data": array.tolist()}
        for name, array in tensors.items()
    ]
    return json.dumps({"inputs": inputs, **fields}).encode()


def typed_request(model, tensors):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in tensors.items():
        tensor = request.inputs.add(name=name, datatype=datatype(array), shape=array.shape)
        getattr(tensor.contents, TYPED_FIELDS[tensor.datatype]).extend(array.ravel().tolist())
    return request


def typed_arrays(response):
    assert not response.raw_output_contents
    return {
        output.name: np.array(
            list(getattr(output.contents, TYPED_FIELDS[output.datatype])), NUMPY[output.datatype]
        ).reshape(output.shape)
        for output in response.outputs
    }


def grpc_infer(front, request, **options):
    with grpc.insecure_channel(front.grpc_host) as channel:
        return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, **options)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]
