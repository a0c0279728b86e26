"""KServe's v1 protocol: JSON rows that state no dtype, so the model's specs supply it.

An instance is a row of numbers, a string, an object of named inputs, or one of the wrappers that
clients put around those: `{"b64": S}`, `{"data": X}`, `{"image": X}`.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pybase64

from pixrelay.contract import TensorSpec
from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.payload import decode_base64
from pixrelay.protocol import jsontext
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor

_WRAPPERS = ("data", "image", "image_bytes", "body")
_UNKNOWN = TensorSpec("BYTES", [-1])


def decode_request(document: Any, specs: Sequence[TensorSpec]) -> Tensors:
    key = "inputs" if isinstance(document, dict) and "instances" not in document else "instances"
    if not isinstance(document, dict) or key not in document:
        raise BadInputError(f'expected {{"instances": [...]}}, got {quoted(document)}')
    return decode_instances(document[key], specs)


def decode_bare(body: bytes, specs: Sequence[TensorSpec]) -> Tensors:
    """A body that needs no envelope: one payload, a bare array, or one object."""
    if not jsontext.looks_like_json(body):
        return {specs[0].name if specs else "input-0": bytes_tensor([body])}
    document = jsontext.loads(body)
    if isinstance(document, dict) and "instances" in document:
        return decode_request(document, specs)
    named = isinstance(document, dict) and set(document) == {spec.name for spec in specs}
    lone = isinstance(document, dict) and not named
    return decode_instances([document] if lone else document, specs)


def decode_instances(instances: Any, specs: Sequence[TensorSpec]) -> Tensors:
    """Rows, or an object with one whole tensor for each input."""
    names = [spec.name for spec in specs]
    if isinstance(instances, dict) and instances and set(instances) <= set(names or instances):
        columns = instances
    elif not isinstance(instances, list | np.ndarray) or not len(instances):
        raise BadInputError(
            f"instances: expected at least one in an array, got {quoted(instances)}"
        )
    elif len(names) > 1 and isinstance(instances[0], dict) and names[0] in instances[0]:
        columns = _columns(instances, names)
    else:
        columns = {names[0] if names else "input-0": instances}
    # BYTES is no type for numbers: read them as they are, and let the contract explain.
    datatypes = {spec.name: spec.dtype for spec in specs if spec.dtype != "BYTES"}
    return {name: _tensor(rows, name, datatypes.get(name)) for name, rows in columns.items()}


def _columns(rows: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    for index, row in enumerate(rows):
        if not isinstance(row, dict) or not row.keys() >= set(names):
            got = list(row) if isinstance(row, dict) else row
            raise BadInputError(f"instances[{index}]: expected keys {names}, got {quoted(got)}")
    return {name: [row[name] for row in rows] for name in names}


def _tensor(instances: Any, name: str, datatype: str | None) -> Array:
    if not isinstance(instances, list) or not instances:
        try:
            return jsontext.numbers(instances, datatype)
        except PixrelayError as error:
            raise error.at("instances") from None
    rows: list[Any] = []
    for index, instance in enumerate(instances):
        try:
            rows.append(_row(instance, name, datatype))
            if _kind(rows[-1]) != _kind(rows[0]):
                raise BadInputError(
                    f"expected {_kind(rows[0])} like the first, got {_kind(rows[-1])}"
                )
        except PixrelayError as error:
            raise error.at(f"instances[{index}]") from None
    if isinstance(rows[0], bytes):
        return bytes_tensor(rows)
    return rows[0][np.newaxis] if len(rows) == 1 else np.stack(rows)


def _kind(row: bytes | Array) -> str:
    return "an image or text" if isinstance(row, bytes) else f"shape {list(row.shape)}"


def _row(instance: Any, name: str, datatype: str | None) -> bytes | Array:
    if isinstance(instance, str):
        return instance.encode()
    if isinstance(instance, list) and len(instance) == 1 and isinstance(instance[0], str | dict):
        return _row(instance[0], name, datatype)
    if not isinstance(instance, dict):
        return jsontext.numbers(instance, datatype)
    if "b64" in instance:
        if not isinstance(instance["b64"], str):
            raise BadInputError(f"b64: expected a string, got {quoted(instance['b64'])}")
        return decode_base64(instance["b64"].encode())
    encoded = [key for key, value in instance.items() if isinstance(value, dict) and "b64" in value]
    for key in (name, *encoded, *_WRAPPERS):
        if key in instance:
            return _row(instance[key], name, datatype)
    return JsonText(jsontext.dumps(instance))  # only a hook can say what it means


def rows_of(tensors: Tensors) -> Any:
    """One tensor's rows; for several, an object for each row, or whole tensors if they differ."""
    values = {name: _values(array) for name, array in tensors.items()}
    if len(values) == 1:
        return next(iter(values.values()))
    if len(lengths := {array.shape[:1] for array in tensors.values()}) != 1 or () in lengths:
        return values
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _values(value: Array | bytes) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value
        return [_values(row) for row in value] if value.ndim else _values(value.item())
    if isinstance(value, JsonText):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": pybase64.b64encode_as_string(value)}


def encode_request(inputs: Tensors) -> bytes:
    first, *others = inputs.values()
    if not others and first.dtype == object:
        instances: Any = [{"b64": pybase64.b64encode_as_string(item)} for item in first.flat]
    elif others or not first.size:
        instances = rows_of(inputs)
    elif first.ndim == 0:
        instances = {name: array.item() for name, array in inputs.items()}
    else:  # KServe's image predictors read "data"; its tabular ones take bare rows
        instances = [{"data": row} for row in first] if first.ndim == 4 else first
    return jsontext.dumps({"instances": instances})


def decode_response(body: bytes, specs: Sequence[TensorSpec]) -> Tensors:
    """Tensors where the predictions are numeric or `specs` describe them; else each as JSON."""
    predictions = _predictions(jsontext.loads(body))
    if len(specs) > 1:
        names = [spec.name for spec in specs]
        whole = predictions if isinstance(predictions, dict) else _columns(predictions, names)
        return {spec.name: _output(whole.get(spec.name), spec) for spec in specs}
    if specs:
        return {specs[0].name: _output(predictions, specs[0])}
    with suppress(BadInputError):
        return {"output-0": jsontext.numbers(predictions, None)}
    exact = _predictions(jsontext.loads(body, arrays=False))
    rows = exact if isinstance(exact, list) else [exact]
    return {"output-0": bytes_tensor(JsonText(jsontext.dumps(row)) for row in rows)}


def _predictions(document: Any) -> Any:
    return document.get("predictions", document) if isinstance(document, dict) else document


def _output(value: Any, spec: TensorSpec) -> Array:
    if spec.dtype != "BYTES":
        return jsontext.numbers(value, spec.dtype)
    if len(spec.shape) > 1:
        inner = TensorSpec("BYTES", spec.shape[1:])
        return np.stack([_output(row, inner) for row in value])
    return (
        bytes_tensor(map(_element, value)) if spec.shape else _output([value], _UNKNOWN).reshape(())
    )


def _element(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, dict) and list(value) == ["b64"]:
        return decode_base64(value["b64"].encode())
    return JsonText(jsontext.dumps(value))
