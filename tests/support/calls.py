"""One way to call by any protocol and see the whole outcome, written without our codecs."""

import json
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import grpc
import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from tests.support.requests import b64

PROTOCOLS = ("v1", "v2", "grpc")
INFER = "/inference.GRPCInferenceService/ModelInfer"
STATUS_OF = {
    "OK": 200,
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "OUT_OF_RANGE": 413,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


@dataclass
class Reply:
    status: int | str  # gRPC's code as its HTTP status, where it has one
    headers: dict
    rows: list | None = None
    error: str = ""


def rest_request(protocol, model, images):
    if protocol == "v1":
        body = {"instances": [{"b64": b64(image)} for image in images]}
        return f"/v1/models/{model}:predict", json.dumps(body).encode()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(images)]}
    body = {"inputs": [tensor | {"data": list(map(b64, images))}]}
    return f"/v2/models/{model}/infer", json.dumps(body).encode()


def rest_reply(status, headers, body):
    document = json.loads(body)
    if status != 200:
        return Reply(status, headers, error=document["error"])
    if "predictions" in document:
        return Reply(200, headers, document["predictions"])
    (output,) = document["outputs"]
    return Reply(200, headers, np.reshape(output["data"], output["shape"]).tolist())


def grpc_request(model, images):
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "image", "datatype": "BYTES", "shape": [len(images)]}],
        raw_input_contents=[b"".join(struct.pack("<I", len(i)) + i for i in images)],
    ).SerializeToString()


def grpc_rows(data):
    message = service_pb2.ModelInferResponse.FromString(data)
    values = np.frombuffer(message.raw_output_contents[0], np.float32)
    return values.reshape(message.outputs[0].shape).tolist()


def grpc_refusal(error):
    code = error.code().name
    return Reply(
        STATUS_OF.get(code, code), dict(error.trailing_metadata() or ()), None, error.details()
    )


def channel_to(front, ca=None):
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", -1),
    ]
    if ca:
        trust = grpc.ssl_channel_credentials(ca.read_bytes())
        return grpc.secure_channel(front.grpc_host, trust, options)
    return grpc.insecure_channel(front.grpc_host, options)


@cache
def trusting(ca):
    return ssl.create_default_context(cafile=ca)


def send(front, protocol, model, images, *, headers=None, deadline=None, ca=None):
    headers = headers or {}
    if protocol == "grpc":
        with channel_to(front, ca) as channel:
            try:
                data, call = channel.unary_unary(INFER).with_call(
                    grpc_request(model, images), deadline or 90, tuple(headers.items())
                )
            except grpc.RpcError as error:
                return grpc_refusal(error)
            return Reply(200, dict(call.trailing_metadata()), grpc_rows(data))
    if deadline:
        headers = headers | {"x-request-timeout": str(deadline)}
    path, body = rest_request(protocol, model, images)
    url = f"http{'s' if ca else ''}://{front.host}{path}"
    with httpx.Client(verify=trusting(ca), trust_env=False, timeout=90) as client:
        response = client.post(url, content=body, headers=headers)
    return rest_reply(response.status_code, dict(response.headers), response.content)


def post_head(path, length, *lines):
    head = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {length}", *lines, "", ""]
    return "\r\n".join(head).encode()


def connect(front):
    return socket.create_connection(("127.0.0.1", front.http_port), timeout=60)


@contextmanager
def pending(front, protocol, model, images):
    """A request whose caller hangs up at the end of the block."""
    if protocol == "grpc":
        with channel_to(front) as channel:
            call = channel.unary_unary(INFER).future(grpc_request(model, images))
            yield
            call.cancel()
    else:
        path, body = rest_request(protocol, model, images)
        with connect(front) as connection:
            connection.sendall(post_head(path, len(body)) + body)
            yield


def samples(service):
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(service, name, **labels):
    """The sum of the series that have these labels."""
    wanted = {(key, str(value)) for key, value in labels.items()}
    matching = (s for s in samples(service) if s.name == f"pixrelay_{name}")
    return sum(s.value for s in matching if wanted <= s.labels.items())


@contextmanager
def all_answered(calls, rows):
    """Repeats each call for as long as the block lasts. Every reply must have these rows."""
    done = threading.Event()

    def repeat(call):
        while not done.is_set():
            reply = call()
            assert (reply.error, reply.rows) == ("", rows)

    with ThreadPoolExecutor(len(calls)) as pool:
        callers = [pool.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()
