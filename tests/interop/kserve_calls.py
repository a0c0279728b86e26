"""Calls `tiny` with KServe's own clients, and prints what they returned as JSON.

For KServe's environment: `kserve_calls.py IMAGE FRONTS`, with each front's URL and gRPC address.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import grpc
import httpx
import kserve
import numpy as np

IMAGE = Path(sys.argv[1]).read_bytes()
TEXT = base64.b64encode(IMAGE).decode()
ONES = np.ones((1, 3, 224, 224), np.float32)


def request(array, datatype, *, binary, model="tiny", **fields):
    tensor = kserve.InferInput("INPUT__0", list(array.shape), datatype)
    tensor.set_data_from_numpy(array, binary_data=binary)
    return kserve.InferRequest(model, [tensor], request_id="mine", **fields)


async def by_v2(infer):
    binary_reply = {"parameters": {"binary_data_output": True}}
    images = {
        "text": request(np.array([TEXT], object), "BYTES", binary=False),
        "bytes": request(np.array([IMAGE], object), "BYTES", binary=True),
    }
    tensors = {
        "listed": request(ONES, "FP32", binary=False),
        "binary": request(ONES, "FP32", binary=True, **binary_reply),
        "FP16": request(ONES.astype(np.float16), "FP16", binary=True),
    }
    results = {}
    for kind, requests in (("image", images), ("tensor", tensors)):
        replies = {name: await infer(each) for name, each in requests.items()}
        assert all((reply.id, reply.model_name) == ("mine", "tiny") for reply in replies.values())
        results[kind] = {k: reply.outputs[0].as_numpy().tolist() for k, reply in replies.items()}
    try:
        await infer(request(ONES[0, 0], "FP32", binary=True))
    except (httpx.HTTPStatusError, grpc.RpcError) as error:
        results["refusal"] = str(error)
    return results


async def call(url, grpc_host):
    async with (
        kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1")) as v1,
        kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as v2,
        kserve.InferenceGRPCClient(grpc_host) as rpc,
    ):
        probes = [
            *(v1.is_server_live(url), v1.is_model_ready(url, "tiny")),
            *(v2.is_server_live(url), v2.is_server_ready(url), v2.is_model_ready(url, "tiny")),
            *(rpc.is_server_live(), rpc.is_server_ready(), rpc.is_model_ready("tiny")),
        ]
        return {
            "probes": [await probe for probe in probes],
            "v1": {
                "image": await v1.infer(url, {"instances": [{"image": {"b64": TEXT}}]}, "tiny"),
                "tensor": await v1.infer(url, {"instances": [{"data": ONES[0].tolist()}]}, "tiny"),
            },
            "v2": await by_v2(lambda each: v2.infer(url, each, "tiny")),
            "grpc": await by_v2(rpc.infer),
        }


async def main():
    fronts = json.loads(sys.argv[2])
    print(json.dumps({name: await call(*addresses) for name, addresses in fronts.items()}))


asyncio.run(main())
