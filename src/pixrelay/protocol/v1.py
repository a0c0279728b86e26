"""KServe's v1 protocol: JSON rows that state no dtype, so the model's specs supply it.

An instance is a row of numbers, a string, an object of named inputs, or one of the wrappers that
clients put around those: `{"b64": S}`, `{"data": X}`, `{"image": X}`.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pybase64

from pixrelay.errors import BadInputError, PixrelayError
from pixrelay.imaging.payload import decode_base64, is_base64_image, media_type
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol import jsontext, options
from pixrelay.protocol.jsontext import shown
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor, dtype_of

_NUMBER = re.compile(r"[-+\d.,eE]{1,30}")
_IMAGE = rb' \{ (?P<wrapper>"(?!b64")\w+" : \{ )?"b64" : "'
_FIRST_IMAGE, _AFTER_IMAGE = (
    re.compile(pattern.replace(b" ", rb"[ \t\r\n]*+"))
    for pattern in (
        rb' \{ "instances" : \[' + _IMAGE,
        rb'" \} (?P<wrapped>\} )?(?:(?P<end>\] \} \Z)|,' + _IMAGE + b")",
    )
)
_MOST_READ_IN_PLACE = 1024
_WRAPPERS = ("data", "image", "image_bytes", "body")

Decoded = tuple[Tensors, options.Options]


def decode_request(
    body: bytes, specs: Sequence[TensorSpec], has_custom_io: bool = False
) -> Decoded:
    """If the model `has_custom_io`, an object with a key that we don't know is left to the hook."""
    if len(specs) < 2 and (images := _plain_images(body)):
        return {specs[0].name if specs else "input-0": bytes_tensor(images)}, {}
    return _from_envelope(_loads(body, specs), specs, has_custom_io)


def _plain_images(body: bytes) -> list[bytes] | None:
    """A fast path for base64 images. It takes 1.7 times the body's memory; the parser takes 4."""
    images: list[bytes] = []
    start = _FIRST_IMAGE.match(body)
    while start and len(images) < _MOST_READ_IN_PLACE:
        after = _AFTER_IMAGE.match(body, end := body.find(b'"', start.end()))
        if end < 0 or not after or bool(after["wrapped"]) != bool(start["wrapper"]):
            return None
        try:
            images.append(pybase64.b64decode(memoryview(body)[start.end() : end], validate=True))
        except ValueError:
            return None
        if after["end"]:
            return images if all(images) else None
        start = after
    return None


def _loads(body: bytes, specs: Sequence[TensorSpec]) -> Any:
    try:
        return jsontext.loads(body)
    except BadInputError as error:
        if len(specs) < 2 or jsontext.looks_like_json(body):
            raise
        names = [spec.name for spec in specs]
        lone_photo = "a photo alone is not enough, unless a hook (--preprocess) makes the rest"
        cause = f"{error}; {lone_photo}" if media_type(body) else error
        raise BadInputError(f"{cause}; send the inputs {names} by name") from None


def _from_envelope(
    document: Any, specs: Sequence[TensorSpec], has_custom_io: bool = False
) -> Decoded:
    key = "inputs" if isinstance(document, dict) and "instances" not in document else "instances"
    if not isinstance(document, dict) or key not in document:
        raise BadInputError(f'expected {{"instances": [...]}}, got {shown(document)}')
    instances = document[key]
    if isinstance(instances, dict) and len(instances) == len(specs) == 1:
        instances = {specs[0].name: next(iter(instances.values()))}  # it goes by any name
    elif isinstance(instances, list) and not has_custom_io:
        instances = [_renamed(instance, specs) for instance in instances]
    return decode_instances(instances, specs), options.from_envelope(document, key)


def _renamed(instance: Any, specs: Sequence[TensorSpec]) -> Any:
    """Renames an instance's only array or image to the model's only numeric input."""
    if isinstance(instance, dict) and len(instance) == len(specs) == 1:
        ((key, value),) = instance.items()
        if key not in ("b64", specs[0].name, *_WRAPPERS) and specs[0].dtype != "BYTES":
            is_image = isinstance(value, str) and key != "text" and is_base64_image(value.encode())
            if is_image or isinstance(value, list | np.ndarray):
                return {specs[0].name: value}
    return instance


def decode_bare(body: bytes, specs: Sequence[TensorSpec], has_custom_io: bool = False) -> Decoded:
    """A body that needs no envelope: one payload, a bare array, or one object."""
    if len(specs) < 2 and not jsontext.looks_like_json(body):
        return {specs[0].name if specs else "input-0": bytes_tensor([body])}, {}
    document = _loads(body, specs)
    if isinstance(document, dict) and "instances" in document:
        return _from_envelope(document, specs, has_custom_io)
    names = {spec.name for spec in specs}
    if isinstance(document, dict) and set(document) == {"inputs", "parameters"} != names:
        inputs = document["inputs"]  # Hugging Face's envelope, where one image needs no list
        listed = [inputs] if isinstance(inputs, str) else inputs
        return _from_envelope(document | {"inputs": listed}, specs, has_custom_io)
    document = document if has_custom_io else _renamed(document, specs)
    named = isinstance(document, dict) and set(document) == names
    lone = isinstance(document, dict) and not named
    return decode_instances([document] if lone else document, specs), {}


def decode_instances(instances: Any, specs: Sequence[TensorSpec]) -> Tensors:
    """Rows, or an object with one whole tensor for each input."""
    names = [spec.name for spec in specs]
    if isinstance(instances, dict) and instances and set(instances) <= set(names or instances):
        columns = instances
    elif not isinstance(instances, list | np.ndarray) or not len(instances):
        raise BadInputError(f"instances: expected at least one in an array, got {shown(instances)}")
    elif len(names) > 1 and isinstance(instances[0], dict) and names[0] in instances[0]:
        columns = _columns(instances, names)
    else:
        columns = {names[0] if names else "input-0": instances}
    # Parse numbers for a BYTES input as numbers, so that the contract check explains the error.
    datatypes = {spec.name: spec.dtype for spec in specs if spec.dtype != "BYTES"}
    inputs = {name: _tensor(rows, name, datatypes.get(name)) for name, rows in columns.items()}
    return inputs | {s.name: _completed(inputs[s.name], s) for s in specs if s.name in inputs}


def _completed(array: Array, spec: TensorSpec) -> Array:
    """Gives an empty array its missing dimensions, which `[]` can't express."""
    if array.size:
        return array
    rest = [max(size, 0) for size in spec.shape[array.ndim :]]
    return np.empty((*array.shape, *rest), dtype_of(spec.dtype))


def _columns(rows: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    for index, row in enumerate(rows):
        if not isinstance(row, dict) or not row.keys() >= set(names):
            got = list(row) if isinstance(row, dict) else row
            raise BadInputError(f"instances[{index}]: expected keys {names}, got {shown(got)}")
    return {name: [row[name] for row in rows] for name in names}


def _tensor(instances: Any, name: str, datatype: str | None) -> Array:
    if isinstance(instances, list) and instances:
        return _stacked(instances, name, datatype, "instances")
    try:
        return _row(instances, name, datatype)
    except PixrelayError as error:
        raise error.at("instances") from None


def _stacked(instances: list[Any], name: str, datatype: str | None, label: str) -> Array:
    rows: list[Array] = []
    for index, instance in enumerate(instances):
        try:
            rows.append(_row(instance, name, datatype))
            if _kind(rows[-1]) != _kind(rows[0]):
                raise BadInputError(
                    f"expected {_kind(rows[0])} like the first, got {_kind(rows[-1])}"
                )
        except PixrelayError as error:
            raise error.at(f"{label}[{index}]") from None
    stack = rows[0][np.newaxis] if len(rows) == 1 else np.stack(rows)
    # With no datatype, stacking an integer row with a float row gives FP64. Narrow it to FP32.
    return stack if datatype or stack.dtype != np.float64 else jsontext.numbers(stack, None)


def _kind(row: Array) -> str:
    if row.dtype != object:
        return f"shape {list(row.shape)}"
    return f"{list(row.shape)} images or texts" if row.ndim else "an image or text"


def _row(instance: Any, name: str, datatype: str | None) -> Array:
    if isinstance(instance, str):
        return _scalar(instance.encode())
    if not isinstance(instance, dict):
        first = instance
        while isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, str | dict) and not (
            datatype and (_is_number(first) or isinstance(instance[-1], int | float))
        ):
            return _stacked(instance, name, datatype, "item")
        return jsontext.numbers(instance, datatype)
    if "b64" in instance:
        if not isinstance(instance["b64"], str):
            raise BadInputError(f"b64: expected a string, got {shown(instance['b64'])}")
        return _scalar(decode_base64(instance["b64"].encode()))
    encoded = [key for key, value in instance.items() if isinstance(value, dict) and "b64" in value]
    for key in (name, *encoded, *_WRAPPERS):
        if key in instance:
            return _row(instance[key], name, datatype)
    return _scalar(JsonText(jsontext.dumps(instance)))  # a text, or else it is for a hook


def _is_number(value: Any) -> bool:
    """A quoted number is reported as a mistake, rather than read as an image."""
    return isinstance(value, str) and _NUMBER.fullmatch(value) is not None


def _scalar(element: bytes) -> Array:
    return bytes_tensor([element]).reshape(())


def rows_of(tensors: Tensors) -> Any:
    """One tensor's rows; for several, an object for each row, or whole tensors if they differ."""
    values = {name: _values(array, _as_json) for name, array in tensors.items()}
    if len(values) == 1:
        return next(iter(values.values()))
    if len(lengths := {array.shape[:1] for array in tensors.values()}) != 1 or () in lengths:
        return values
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _values(array: Array, convert: Callable[[bytes], Any]) -> Any:
    if array.dtype != object:
        return array
    return np.fromiter(map(convert, array.flat), object).reshape(array.shape).tolist()


def _as_json(element: bytes) -> Any:
    if isinstance(element, JsonText):
        return element
    try:
        return element.decode()
    except UnicodeDecodeError:
        return _as_base64(element)


def _as_base64(element: bytes) -> dict[str, str]:
    if is_base64_image(element):  # already base64, so don't encode it twice
        element = decode_base64(element)
    return {"b64": pybase64.b64encode_as_string(element)}


def encode_request(inputs: Tensors, parameters: options.Options | None = None) -> bytes:
    first, *others = inputs.values()
    instances: Any
    if any(array.shape[:1] == (0,) for array in inputs.values()):
        instances = {name: _values(array, _as_json) for name, array in inputs.items()}
    elif others:
        instances = rows_of(inputs)
    elif first.dtype == object:
        is_list = first.shape[1:] in ((), (1,))  # of payloads, in any of the usual shapes
        instances = _values(first.reshape(-1) if is_list else first, _as_base64)
    elif first.ndim == 0:
        instances = inputs
    else:  # KServe's image predictors read "data"; its tabular ones take bare rows
        instances = [{"data": row} for row in first] if first.ndim == 4 else first
    return jsontext.dumps(
        {"instances": instances, **({"parameters": parameters} if parameters else {})}
    )


def decode_response(body: bytes, specs: Sequence[TensorSpec]) -> Tensors:
    """Tensors where the predictions fit `specs` or are numeric; else each row as JSON."""
    predictions = _predictions(jsontext.loads(body))
    if len(specs) > 1:
        names = [spec.name for spec in specs]
        whole = predictions if isinstance(predictions, dict) else _columns(predictions, names)
        return {spec.name: _output(whole.get(spec.name), spec) for spec in specs}
    name = specs[0].name if specs else "output-0"
    with suppress(BadInputError):
        return {name: _output(predictions, specs[0]) if specs else _unstated(predictions)}
    exact = _predictions(jsontext.loads(body, arrays=False))
    rows = exact if isinstance(exact, list) else [exact]
    return {name: bytes_tensor(JsonText(jsontext.dumps(row)) for row in rows)}


def _unstated(predictions: Any) -> Array:
    """Rows are taken for FP32. Lone numbers, such as prices, keep every digit."""
    array = jsontext.numbers(predictions, None)
    lone = array.ndim < 2 and array.dtype == np.float32
    return jsontext.numbers(predictions, "FP64") if lone else array


def _predictions(document: Any) -> Any:
    return document.get("predictions", document) if isinstance(document, dict) else document


def _output(value: Any, spec: TensorSpec) -> Array:
    if spec.dtype == "BYTES":
        return _completed(_elements(value, len(spec.shape)), spec)
    return _completed(jsontext.numbers(value, spec.dtype, nulls=True), spec)


def _elements(value: Any, rank: int) -> Array:
    if not rank:
        return _scalar(_element(value))
    return np.stack([_elements(row, rank - 1) for row in value]) if len(value) else bytes_tensor([])


def _element(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, dict) and list(value) == ["b64"]:
        return decode_base64(value["b64"].encode())
    return JsonText(jsontext.dumps(value))
