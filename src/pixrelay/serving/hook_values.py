"""Converts between the Python values of hooks, and payloads and tensors."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pixrelay.errors import BadInputError, HookError, first_line, quoted, redact
from pixrelay.model.contract import TensorSpec
from pixrelay.process.threads import LARGE_BINARY
from pixrelay.protocol import files, jsontext
from pixrelay.protocol.texts import text_payload
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor, dtype_of, encoded


def from_body(payload: bytes) -> Any:
    if jsontext.looks_like_json(payload):
        with suppress(BadInputError):
            return jsontext.plain(payload)
    return bytes(payload)


def from_tensors(tensors: Tensors) -> Any:
    """One array, or a list of them, as in ClearML. They are copies, since hooks may modify them."""
    arrays = [array.copy() for array in tensors.values()]
    return arrays[0] if len(arrays) == 1 else arrays


def from_answer(answer: Any) -> Any:
    """The lists, dicts and numbers that a caller would read. An answer may hold arrays or JSON."""
    return json.loads(jsontext.dumps(answer))


def is_heavy(value: Any) -> bool:
    return not isinstance(value, np.ndarray) or value.nbytes >= LARGE_BINARY


def to_inputs(value: Any, specs: Sequence[TensorSpec]) -> Tensors:
    by_name = {spec.name: spec for spec in specs}
    match value, specs:
        case {"text": str(text), **others}, [first] if not others and first.dtype != "BYTES":
            return {first.name: bytes_tensor([text_payload(text)])}  # a text is passed on unchanged
    if not isinstance(value, dict):
        values = value if len(specs) > 1 and isinstance(value, list | tuple) else [value]
        value = dict(zip([*(by_name or ["input-0"]), "extra"], values, strict=False))
    try:
        return {name: _to_input(each, by_name.get(name)) for name, each in value.items()}
    except BadInputError as error:
        raise error.at("the result of preprocess") from None


def _to_input(value: Any, spec: TensorSpec | None) -> Array:
    """Hooks are often loose about dtype and batch: cast if lossless, and add the batch axis."""
    if isinstance(value, bytes | str):
        value = [value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadInputError("expected a regular array, got rows of different lengths") from None
    except Exception as error:  # a tensor on a GPU, or with gradients
        raise BadInputError(f"expected an array: {redact(first_line(error))}") from None
    if array.dtype.kind in "SU":
        array = encoded(np.asarray(value, object))
    elif array.dtype == object:
        raise BadInputError(f"expected an array, got {quoted(value)}")
    elif spec is None or array.dtype != dtype_of(spec.dtype):
        array = jsontext.numbers(array, spec.dtype if spec else None)
    return array[np.newaxis] if spec and array.ndim == len(spec.shape) - 1 else array


def to_outputs(rows: Any) -> Tensors:
    """What `process` returned, for a protocol that carries only tensors."""
    each = rows if isinstance(rows, list) else [rows]
    if not any(isinstance(row, dict | str | bytes) for row in each):
        with suppress(ValueError, TypeError, RuntimeError):
            if (array := np.asarray(rows)).dtype.kind in "biuf":
                return {"output-0": array}
    return {"output-0": bytes_tensor(map(to_json, each))}


def to_json(result: Any) -> JsonText:
    if isinstance(result, files.Response):
        return files.as_answer(result)
    try:
        return JsonText(jsontext.dumps(result))
    except TypeError as error:
        reason = first_line(error.__cause__ or error)
        raise HookError(f"the hook's result is not JSON: {reason}") from None
