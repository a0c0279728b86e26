"""Hugging Face's task API. A request doesn't name its task, so the model's own decides.

Answers take the form that transformers' pipelines give them.
"""

import io
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pybase64
from PIL import Image

from pixrelay.errors import BadInputError
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import EDGES
from pixrelay.imaging.payload import decode_base64, is_base64_image
from pixrelay.protocol import files, jsontext, options
from pixrelay.protocol.jsontext import shown
from pixrelay.protocol.schema import Json
from pixrelay.protocol.texts import text_payload
from pixrelay.protocol.vectors import as_inputs, dimensions_of
from pixrelay.tensors import Array, JsonText, Tensors

# Parameter values that we accept because they match what we do anyway. Despite `truncate`, a text
# that is too long gets a 400.
_AS_WE_DO: dict[str, dict[str, tuple[object, ...]]] = {
    "segmentation": {"subtask": ("semantic",)},
    "instance_segmentation": {"subtask": ("instance",)},
    "embedding": {
        "encoding_format": ("float",),
        "truncate": (False, True),
        "truncation_direction": ("left", "right", "Left", "Right"),
    },
}
_OPENING = 64  # enough base64 characters to hold any image's signature
_BYTES_TO_DECODE = 100  # for each character of a mask's run lengths


class TaskRequest(NamedTuple):
    """A JSON body's fields."""

    strings: list[str]
    is_list: bool
    may_be_texts: bool
    dimensions: int | None
    options: options.Options

    def inputs(self) -> Tensors:
        return as_inputs(self.strings, self._payload)

    def _payload(self, string: str) -> bytes:
        opening = string[:_OPENING]
        is_image = opening.lower().startswith("data:image/") or is_base64_image(opening.encode())
        is_text = self.may_be_texts and not is_image
        return text_payload(string) if is_text else decode_base64(string.encode())


def decode_request(body: bytes, task: str) -> TaskRequest:
    """Feature extraction has its parameters beside `inputs`, and other tasks in an object."""
    document = jsontext.loads(body)
    if not (isinstance(document, dict) and "inputs" in document):
        raise BadInputError(f'expected a file or {{"inputs": ...}}, got {shown(document)}')
    inputs, nested = document.pop("inputs"), document.pop("parameters", None)
    strings = inputs if isinstance(inputs, list) and inputs else [inputs]
    if not all(isinstance(each, str) for each in strings):
        raise BadInputError(f"inputs: expected a string or a list of them, got {shown(inputs)}")
    if not isinstance(nested, dict | None):
        raise BadInputError(f"parameters: expected an object, got {shown(nested)}")
    parameters = {k: v for k, v in (document | (nested or {})).items() if v is not None}
    for name, values in _AS_WE_DO.get(task, {}).items():
        if not (
            isinstance(value := parameters.pop(name, values[0]), str | bool) and value in values
        ):
            expected = " or ".join(map(shown, values))
            raise BadInputError(f"{name}: this model takes {expected}, got {shown(value)}")
    embeds = task == "embedding" and options.CANDIDATE_LABELS not in parameters
    dimensions = dimensions_of(parameters.pop("dimensions", None)) if embeds else None
    given = options.from_parameters(parameters)
    return TaskRequest(strings, strings is inputs, embeds, dimensions, given)


def scored_entries(answer: Any) -> Any:
    """Classes or boxes. Any other answer, such as a hook's own, stays as it is."""
    is_json = isinstance(answer, JsonText) and answer.startswith(b'[{"')
    entries = jsontext.loads(answer, arrays=False) if is_json else answer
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

    def __init__(self, png: bytes, classes: list[Json]) -> None:
        """Reads only the PNG's header."""
        self.classes = classes
        self._png = Image.open(io.BytesIO(png), formats=["PNG"])
        # At the peak, three copies: Pillow's pixels, their bytes and the array.
        self.memory = 3 * self._png.width * self._png.height * (1 if self._png.mode == "L" else 2)

    def pixels(self) -> Array:
        with closing(self._png):
            return np.asarray(self._png)


def class_map_in(answer: Any) -> ClassMap | None:
    """None for a hook's own answer."""
    match jsontext.loads(answer, arrays=False) if files.is_mask(answer) else None:
        case {"mask": str(mask), "classes": list(classes)} if all(map(_is_class, classes)):
            return ClassMap(pybase64.b64decode(mask), classes)
    return None


def segment(pixels: Array, entry: Json) -> JsonText:
    """As in transformers, a semantic class has no score."""
    mask = _png(pixels == entry["index"])
    return JsonText(jsontext.dumps({"label": _label(entry), "score": None, "mask": mask}))


def instance_memory(entry: Any) -> int:
    """The bytes that `instance` needs for this box. 0 if it has no run lengths."""
    match entry:
        case {"mask": {"size": [int(height), int(width)], "counts": str(counts)}}:
            return 2 * height * width + _BYTES_TO_DECODE * len(counts)
    return 0


def instance(entry: Json) -> JsonText:
    """The box, with its mask as a PNG. The two tasks' requests are alike, so this answers both."""
    window, left, top = run_lengths.decode(entry["mask"])
    pixels = np.zeros(entry["mask"]["size"], bool)
    pixels[top : top + len(window), left : left + window.shape[1]] = window
    return JsonText(jsontext.dumps(entry | {"mask": _png(pixels)}))


def _png(pixels: Array) -> str:
    """In base64. It overwrites the booleans, to save a copy."""
    mask = pixels.view(np.uint8)
    mask *= 255
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG", compress_level=1)
    return pybase64.b64encode_as_string(file.getbuffer())
