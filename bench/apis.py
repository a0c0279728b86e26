"""How each server is sent a photo, and where its answer names the top class."""

import base64
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Payload = tuple[dict[str, str], bytes]  # headers and body


@dataclass(frozen=True)
class Api:
    path: str
    encode: Callable[[bytes], Payload]
    top_class: Callable[[Any], int]


def _raw(photo: bytes) -> Payload:
    return {"Content-Type": "image/jpeg"}, photo


def _in_json(wrap: Callable[[str], object]) -> Callable[[bytes], Payload]:
    def encode(photo: bytes) -> Payload:
        body = json.dumps(wrap(base64.b64encode(photo).decode()))
        return {"Content-Type": "application/json"}, body.encode()

    return encode


def _v2_binary(photo: bytes) -> Payload:
    return v2_binary("BYTES", [1, 1], struct.pack("<I", len(photo)) + photo)


def v2_binary(datatype: str, shape: list[int], data: bytes) -> Payload:
    tensor = {"name": "image", "datatype": datatype, "shape": shape}
    head = json.dumps({"inputs": [{**tensor, "parameters": {"binary_data_size": len(data)}}]})
    return {"Inference-Header-Content-Length": str(len(head))}, head.encode() + data


def _v2_class(reply: Any) -> int:
    return int(next(o["data"][0] for o in reply["outputs"] if o["name"] == "classes"))


def _row_class(row: Any) -> int:
    return int(row["classes"][0])


def _our_class(reply: Any) -> int:
    """Of the best class or box. An embedding's is its largest component."""
    (answer,) = reply["predictions"]
    return int(answer[0]["index"] if isinstance(answer[0], dict) else answer.index(max(answer)))


_V1, _V2 = "/v1/models/m:predict", "/v2/models/m/infer"
_v1_base64 = _in_json(lambda text: {"instances": [{"image": {"b64": text}}]})
_v2_base64 = _in_json(
    lambda text: {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [text]}]}
)

PIXRELAY = Api(_V1, _v1_base64, _our_class)
PIXRELAY_RAW = Api(_V1, _raw, PIXRELAY.top_class)
KSERVE_PAIR = Api(_V1, _v1_base64, lambda reply: _row_class(reply["predictions"][0]))
KSERVE_ALONE = Api(_V1, _raw, KSERVE_PAIR.top_class)
TRITON = Api(_V2, _v2_binary, _v2_class)
MLSERVER = Api(_V2, _v2_base64, _v2_class)
TORCHSERVE = Api("/predictions/m", _raw, _row_class)
MOSEC = Api("/inference", _raw, _row_class)
LITSERVE = Api("/predict", _in_json(lambda text: {"image": text}), _row_class)
BENTOML = Api("/predict", _raw, _row_class)
