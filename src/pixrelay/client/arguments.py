"""Converts and validates the arguments that a user gives to the client."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol import jsontext
from pixrelay.protocol.options import CANDIDATE_LABELS, Options, from_parameters
from pixrelay.protocol.texts import text_payload
from pixrelay.tasks import TASK_CLASSES
from pixrelay.tasks.base import Task
from pixrelay.tasks.zero_shot import ZeroShot
from pixrelay.tensors import Array, Tensors, datatype_of, encoded

ImageLike = str | os.PathLike[str] | bytes | bytearray | BinaryIO | Image.Image | NDArray[np.uint8]

_MAX_INTEGER = 10**9 - 1  # The largest that a server reads, and as good as no limit.
_TASKS: tuple[type[Task], ...] = (*TASK_CLASSES.values(), ZeroShot)
_SCHEMAS = {each["name"]: each["schema"] for task in _TASKS for each in task.parameters}
_EXACT_TYPES = {
    "integer": (int, "a whole number"),
    "boolean": (bool, "True or False"),
    "string": (str, "a string"),
    "array": (list, "a list of strings"),
}
_PNG_MODES = {"1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA"}
_TIFF_MODES = {"CMYK", "F", "I", "I;16L", "LAB"}


def is_batch(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim == 4
    is_one = isinstance(images, str | bytes | bytearray | Mapping) or hasattr(images, "read")
    return isinstance(images, Iterable) and not is_one


def _is_sequence(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def text_payloads(texts: object) -> list[bytes]:
    """Of one text, or of any number of them."""
    payloads: list[bytes] = []
    for index, text in enumerate(texts if _is_sequence(texts) else [texts]):
        try:
            if not isinstance(text, str):
                raise BadInputError(f"expected a string, got {type(text).__name__}")
            payloads.append(text_payload(str(text)))
        except PixrelayError as error:
            raise error.at_instance(index) from None
    return payloads


def options_of(given: Mapping[str, Any]) -> Options:
    """Checks the options against those that the tasks declare. None means the task's default."""
    values = {}
    for name, value in given.items():
        if name not in _SCHEMAS:
            raise BadInputError(f"no option named {quoted(name)}; there are {', '.join(_SCHEMAS)}")
        if _SCHEMAS[name]["type"] == "array" and _is_sequence(value):
            value = [*value]
        kind, expected = _EXACT_TYPES.get(_SCHEMAS[name]["type"], (type(value), ""))
        if value is not None and type(value) is not kind:
            raise BadInputError(f"{name}: expected {expected}, got {quoted(value)}")
        values[name] = min(value, _MAX_INTEGER) if type(value) is int else value
    options = from_parameters(values)
    for task in TASK_CLASSES.values():
        if any(each["name"] in options for each in task.parameters):
            task(options)  # It refuses a value that is out of range.
    if CANDIDATE_LABELS in options:
        ZeroShot(options)
    return options


def image_files(images: Sequence[ImageLike], start: int = 0) -> list[bytes]:
    files = []
    for index, image in enumerate(images, start):
        try:
            files.append(_image_file(image))
        except PixrelayError as error:
            raise error.at(f"instances[{index}]") from error.__cause__
    return files


def _image_file(image: object) -> bytes:
    if hasattr(image, "read"):
        return _whole_file(image)
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise BadInputError(f"can't read {quoted(os.fspath(image), 200)}: {reason}") from error
    if isinstance(image, np.ndarray):
        image = _picture(image)
    if not isinstance(image, Image.Image):
        raise BadInputError(
            f"expected a path, bytes, a file, a PIL image or an array, got {type(image).__name__}"
        )
    try:
        return _lossless(image)
    except (OSError, ValueError, SystemError) as error:
        raise BadInputError(f"the PIL image can't be encoded: {error}") from error


def _whole_file(file: Any) -> bytes:
    """Reads from the start, as Pillow does, so that a list of files can be sent again."""
    with suppress(AttributeError, OSError, ValueError):  # A stream can't seek.
        file.seek(0)
    try:
        return bytes(file.read())
    except (OSError, TypeError, ValueError) as error:
        raise BadInputError(f"expected a file that is open in binary mode: {error}") from error


def _picture(array: Array) -> Image.Image:
    depth = array.shape[2:]
    if array.dtype != np.uint8 or array.ndim < 2 or depth not in ((), (1,), (3,), (4,)):
        raise BadInputError(
            "expected uint8 [height, width] or [height, width, 1, 3 or 4], got "
            f"{array.dtype} {list(array.shape)}; infer() takes ready tensors"
        )
    return Image.fromarray(array[..., 0] if depth == (1,) else array)


def _lossless(image: Image.Image) -> bytes:
    """Encodes it with its orientation and colour profile, so that it gets its file's answer."""
    file = io.BytesIO()
    image = image.copy()  # saving writes to the object, which other threads may be sending too
    exif = image.info.get("exif") or b""
    if image.mode in _TIFF_MODES:
        image.save(file, "TIFF", exif=exif, compression="tiff_lzw")
    else:
        flat = image if image.mode in _PNG_MODES else image.convert("RGBA")
        flat.save(file, "PNG", exif=exif, compress_level=1)
    return file.getvalue()


def tensors_of(inputs: Mapping[str, ArrayLike], specs: Sequence[TensorSpec]) -> Tensors:
    if not isinstance(inputs, Mapping) or not inputs:
        names = [spec.name for spec in specs] or ["input-0"]
        raise BadInputError(f"expected a dict with a tensor for each of {names}")
    datatypes = {spec.name: spec.dtype for spec in specs if spec.dtype != "BYTES"}
    if len(inputs) == len(specs) == len(datatypes) == 1:  # a lone input goes by any name
        datatypes = dict.fromkeys(inputs, specs[0].dtype)
    tensors = {}
    for name, value in inputs.items():
        try:
            tensors[name] = _tensor(value, datatypes.get(name))
        except PixrelayError as error:
            raise error.at(f"input {quoted(name)}") from None
    return tensors


def _tensor(value: Any, datatype: str | None) -> Array:
    """An array keeps its dtype. Python's numbers have none, and take the model's."""
    typed = hasattr(value, "dtype")
    try:
        array = np.asarray(value, None if typed else object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInputError(f"not an array: {error}") from None
    if array.dtype.kind not in "OSU":
        datatype_of(array)
        return array
    if all(isinstance(item, str | bytes) for item in array.flat):
        return encoded(array)
    return jsontext.numbers(array.tolist(), datatype)
