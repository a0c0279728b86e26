"""How each server is sent a photo, and where its reply holds the answer."""

import base64
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Payload = tuple[dict[str, str], bytes]  # headers and body
Answer = int | list[float]  # the top class, or an embedder's vector


@dataclass(frozen=True)
class Api:
    path: str
    encode: Callable[[bytes], Payload]
    answer: Callable[[Any], Answer]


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


def _v2_answer(reply: Any) -> Answer:
    return _row_answer({output["name"]: output["data"] for output in reply["outputs"]})


def _row_answer(row: Any) -> Answer:
    """A peer gives five scores and classes, but an embedder's scores are its whole vector."""
    return row["scores"] if len(row["scores"]) > len(row["classes"]) else int(row["classes"][0])


def _our_answer(reply: Any) -> Answer:
    """The best class, the best box's class, or the vector."""
    (answer,) = reply["predictions"]
    return answer[0]["index"] if isinstance(answer[0], dict) else answer


def _class_of_boxes(reply: Any) -> Answer:
    """The class that all 20 boxes have, or else -1."""
    first, *others = (box["classes"][0]["index"] for box in reply["predictions"][0])
    return first if others == [first] * 19 else -1


def _text_to_embed(text: bytes) -> Payload:
    body = json.dumps({"model": "m", "input": [text.decode().strip()]})
    return {"Content-Type": "application/json"}, body.encode()


_photo_to_embed = _in_json(
    lambda text: {"model": "m", "input": [f"data:image/jpeg;base64,{text}"], "modality": "image"}
)
_V1, _V2 = "/v1/models/m:predict", "/v2/models/m/infer"
_v1_base64 = _in_json(lambda text: {"instances": [{"image": {"b64": text}}]})
_v2_base64 = _in_json(
    lambda text: {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [text]}]}
)

PIXRELAY = Api(_V1, _v1_base64, _our_answer)
PIXRELAY_RAW = Api(_V1, _raw, PIXRELAY.answer)
PIPELINE = Api(_V1, _raw, _class_of_boxes)
KSERVE_PAIR = Api(_V1, _v1_base64, lambda reply: _row_answer(reply["predictions"][0]))
KSERVE_ALONE = Api(_V1, _raw, KSERVE_PAIR.answer)
TRITON = Api(_V2, _v2_binary, _v2_answer)
MLSERVER = Api(_V2, _v2_base64, _v2_answer)
TORCHSERVE = Api("/predictions/m", _raw, _row_answer)
MOSEC = Api("/inference", _raw, _row_answer)
LITSERVE = Api("/predict", _in_json(lambda text: {"image": text}), _row_answer)
BENTOML = Api("/predict", _raw, _row_answer)
EMBED_PHOTO = Api("/v1/embeddings", _photo_to_embed, lambda reply: reply["data"][0]["embedding"])
EMBED_TEXT = Api(EMBED_PHOTO.path, _text_to_embed, EMBED_PHOTO.answer)
