"""Hugging Face's task API. A request doesn't name its task, so the model's own decides.

Answers take the form that transformers' pipelines give them.
"""

import io
from typing import Any, NamedTuple

import numpy as np
import pybase64
from PIL import Image

from pixrelay.errors import BadInputError
from pixrelay.imaging.geometry import EDGES
from pixrelay.imaging.payload import decode_base64, is_base64_image
from pixrelay.protocol import jsontext, options
from pixrelay.protocol.jsontext import shown
from pixrelay.protocol.schema import Json
from pixrelay.protocol.texts import text_payload
from pixrelay.protocol.vectors import as_inputs, dimensions_of
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor

# The values that describe what we do anyway. No text is ever cut: one that is too long gets a 400.
_AS_WE_DO: dict[str, dict[str, tuple[object, ...]]] = {
    "segmentation": {"subtask": ("semantic",)},
    "embedding": {
        "encoding_format": ("float",),
        "truncate": (False, True),
        "truncation_direction": ("left", "right", "Left", "Right"),
    },
}
_OPENING = 64  # characters of base64, which hold any image's signature


class TaskRequest(NamedTuple):
    inputs: Tensors
    options: options.Options
    dimensions: int | None = None


class Envelope(NamedTuple):
    """A JSON body's fields."""

    strings: list[str]
    is_list: bool
    parameters: Json

    def request_for(self, task: str) -> TaskRequest:
        parameters = dict(self.parameters)
        for name, values in _AS_WE_DO.get(task, {}).items():
            value = parameters.pop(name, values[0])
            if not (isinstance(value, str | bool) and value in values):
                expected = " or ".join(map(shown, values))
                raise BadInputError(f"{name}: this model takes {expected}, got {shown(value)}")
        is_embedder = task == "embedding" and options.CANDIDATE_LABELS not in parameters
        dimensions = dimensions_of(parameters.pop("dimensions", None)) if is_embedder else None
        inputs = as_inputs(self.strings, _image_or_text if is_embedder else _image)
        return TaskRequest(inputs, options.from_parameters(parameters), dimensions)


def decode_file(file: bytes) -> TaskRequest:
    return TaskRequest({"input-0": bytes_tensor([file])}, {})


def decode_envelope(body: bytes) -> Envelope:
    """Feature extraction has its parameters beside `inputs`, and other tasks in an object."""
    document = jsontext.loads(body)
    if not (isinstance(document, dict) and "inputs" in document):
        raise BadInputError(f'expected a file or {{"inputs": ...}}, got {shown(document)}')
    inputs, parameters = document.pop("inputs"), document.pop("parameters", None)
    strings = inputs if isinstance(inputs, list) and inputs else [inputs]
    if not all(isinstance(each, str) for each in strings):
        raise BadInputError(f"inputs: expected a string or a list of them, got {shown(inputs)}")
    if not isinstance(parameters, dict | None):
        raise BadInputError(f"parameters: expected an object, got {shown(parameters)}")
    given = (document | (parameters or {})).items()
    return Envelope(strings, strings is inputs, {k: v for k, v in given if v is not None})


def _image(string: str) -> bytes:
    return decode_base64(string.encode())


def _image_or_text(string: str) -> bytes:
    opening = string[:_OPENING]
    is_image = opening.lower().startswith("data:image/") or is_base64_image(opening.encode())
    return _image(string) if is_image else text_payload(string)


def scored_entries(answer: Any) -> Any:
    """Classes or boxes. Any other answer, such as a hook's own, stays as it is."""
    entries = jsontext.loads(answer, arrays=False) if isinstance(answer, JsonText) else answer
    if isinstance(entries, list) and all(_is_class(e) and "score" in e for e in entries):
        return [_scored(entry) for entry in entries]
    return answer


def _is_class(entry: Any) -> bool:
    return isinstance(entry, dict) and "label" in entry and "index" in entry


def _label(entry: Json) -> Any:
    return f"LABEL_{entry['index']}" if entry["label"] is None else entry["label"]


def _scored(entry: Json) -> Json:
    theirs = {key: value for key, value in entry.items() if key != "index"}
    if isinstance(box := entry.get("box"), dict) and tuple(box) == EDGES:
        theirs["box"] = {edge: int(place) for edge, place in box.items()}
    return theirs | {"label": _label(entry)}


class ClassMap:
    """A segmenter's answer, which becomes one black-and-white mask for each class."""

    def __init__(self, answer: JsonText) -> None:
        """Reads only the header of its PNG."""
        fields = jsontext.loads(answer, arrays=False)
        self.classes: list[Json] = fields["classes"]
        self._png = Image.open(io.BytesIO(pybase64.b64decode(fields["mask"])), formats=["PNG"])
        # Pillow's pixels, their bytes and the array; later the array, a mask and its PNG.
        self.memory = 3 * self._png.width * self._png.height * (1 if self._png.mode == "L" else 2)

    def pixels(self) -> Array:
        try:
            return np.asarray(self._png)
        finally:
            self._png.close()


def segment(pixels: Array, entry: Json) -> JsonText:
    """As in transformers, a semantic class has no score."""
    mask = (pixels == entry["index"]).view(np.uint8)
    mask *= 255
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG", compress_level=1)
    text = pybase64.b64encode_as_string(file.getbuffer())
    return JsonText(jsontext.dumps({"label": _label(entry), "score": None, "mask": text}))
