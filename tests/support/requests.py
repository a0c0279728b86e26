"""Every way to send images or tensors, written without our codecs."""

import base64
import io
import json

import numpy as np
import tritonclient.grpc
import tritonclient.http
from PIL import Image


def b64(data):
    return base64.b64encode(data).decode()


def png(colour, size=(40, 30)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def v1_base64(front, model, images, query=""):
    body = {"instances": [{"image": {"b64": b64(image)}} for image in images]}
    return ok(front.http.post(f"/v1/models/{model}:predict{query}", json=body))["predictions"]


def v1_raw(front, model, image, query=""):
    return ok(front.http.post(f"/v1/models/{model}:predict{query}", content=image))["predictions"]


def v1_tensor(front, model, array):
    body = json.dumps({"instances": [{"data": row} for row in array.tolist()]})
    reply = ok(front.http.post(f"/v1/models/{model}:predict", content=body))
    return np.array(reply["predictions"], np.float32)


def v2_json(front, model, array):
    is_bytes = array.dtype == object
    tensor = {
        "name": "input-0",
        "shape": array.shape,
        "datatype": "BYTES" if is_bytes else "FP32",
        "data": [b64(image) for image in array] if is_bytes else array.ravel().tolist(),
    }
    (output,) = ok(front.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]}))[
        "outputs"
    ]
    return np.array(output["data"], np.float32).reshape(output["shape"])


def _by_triton(api, address, model, array):
    tensor = api.InferInput("input-0", array.shape, "BYTES" if array.dtype == object else "FP32")
    with api.InferenceServerClient(address) as client:
        return client.infer(model, [tensor.set_data_from_numpy(array)]).as_numpy("output-0")


def v2_binary(front, model, array):
    return _by_triton(tritonclient.http, front.host, model, array)


def v2_grpc(front, model, array):
    return _by_triton(tritonclient.grpc, front.grpc_host, model, array)
