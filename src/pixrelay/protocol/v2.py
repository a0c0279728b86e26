"""The Open Inference Protocol over REST, with Triton's binary tensor data extension.

A body is JSON, then the bytes of each binary tensor in listed order. Where there are any, a header
gives the JSON's length.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pybase64

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol import binary, jsontext, options
from pixrelay.protocol.jsontext import shown
from pixrelay.protocol.request import Request, RequestedOutput, count, flag, timeout_of
from pixrelay.tensors import Array, Tensors, bytes_tensor, datatype_of, dtype_of

T = TypeVar("T")
Body = tuple[bytes, int | None]  # with the JSON's length, if binary tensors follow it

_HEADER = "Inference-Header-Content-Length"
_JSON_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


def decode_request(body: bytes, json_length: str | None) -> Request:
    document, inputs = _decode(body, json_length, "inputs")
    if not inputs:
        raise BadInputError("inputs: expected at least one tensor")
    parameters = _member(document, "parameters", dict, {})
    outputs = {}
    for index, output in enumerate(_member(document, "outputs", list, [])):
        try:
            requested = RequestedOutput.from_parameters(_member(output, "parameters", dict, {}))
            outputs[_member(output, "name", str)] = requested
        except PixrelayError as error:
            raise error.at(f"outputs[{index}]") from None
    return Request(
        inputs,
        outputs,
        id=_member(document, "id", str, ""),
        binary=bool(flag(parameters, "binary_data_output")),
        timeout=timeout_of(parameters),
        options=options.from_parameters(parameters),
    )


def decode_raw_request(body: bytes, specs: Sequence[TensorSpec]) -> Request:
    """A header length of 0: the body is the one input, with a batch of one."""
    if len(specs) != 1:
        raise BadInputError(f"{_HEADER} 0 needs a model with one input; this has {len(specs)}")
    spec = specs[0]
    if spec.dtype == "BYTES":
        array = bytes_tensor([body]).reshape([1] * len(spec.shape))
        return Request({spec.name: array}, binary=True)
    shape = list(spec.shape)
    if shape[:1] == [-1] and len(shape) > 1:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise BadInputError(f"{_HEADER} 0 can't tell the sizes of {spec}; send a JSON header")
    if -1 in shape:
        unit = -math.prod(shape) * dtype_of(spec.dtype).itemsize
        shape[shape.index(-1)] = len(body) // max(unit, 1)
    try:
        return Request({spec.name: binary.from_bytes(body, spec.dtype, shape)}, binary=True)
    except PixrelayError as error:
        raise error.at(f"a raw request ({_HEADER} 0)") from None


def encode_response(head: dict[str, Any], outputs: Tensors, request: Request) -> Body:
    return _encode(head, "outputs", outputs, request.wants_binary)


def encode_request(
    inputs: Tensors, parameters: options.Options | None = None, *, as_binary: bool
) -> Body:
    if as_binary:
        head = {"parameters": {**(parameters or {}), "binary_data_output": True}}
        return _encode(head, "inputs", inputs, lambda _: True)
    # Triton and KServe refuse 16-bit floats in JSON.
    widened = {
        name: array.astype(np.float32) if datatype_of(array) in ("FP16", "BF16") else array
        for name, array in inputs.items()
    }
    return _encode(
        {"parameters": parameters} if parameters else {}, "inputs", widened, lambda _: False
    )


def decode_response(body: bytes, json_length: str | None) -> Tensors:
    return _decode(body, json_length, "outputs")[1]


def _encode(
    head: dict[str, Any], key: str, tensors: Tensors, is_binary: Callable[[str], bool]
) -> Body:
    entries, blobs = [], []
    for name, array in tensors.items():
        entry: dict[str, Any] = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        if is_binary(name):
            blobs.append(binary.to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        elif array.dtype == object:
            entry["data"] = [_as_text(element) for element in array.flat]
        else:
            entry["data"] = array.reshape(-1)
        entries.append(entry)
    text = jsontext.dumps({**head, key: entries})
    if not blobs:
        return text, None
    text += b" " * (-len(text) % 8)  # aligns the first tensor, so that it is read in place
    return b"".join([text, *blobs]), len(text)


def _as_text(element: bytes) -> str:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return pybase64.b64encode_as_string(element)


def _decode(body: bytes, json_length: str | None, key: str) -> tuple[Any, Tensors]:
    document, rest = _split(body, json_length)
    sent = f"{_HEADER} is {json_length or 'missing'} and the body has {len(body)} bytes"
    tensors: Tensors = {}
    for index, entry in enumerate(_member(document, key, list)):
        try:
            name = _member(entry, "name", str)
            if name in tensors:
                raise BadInputError(f"the name {quoted(name)} is used twice")
            datatype, shape = _member(entry, "datatype", str), _shape(entry)
            size = count(_member(entry, "parameters", dict, {}), "binary_data_size")
            if size is None:
                tensors[name] = _from_json(entry.get("data"), datatype, shape, key == "outputs")
            elif entry.get("data") is not None:
                raise BadInputError("has both data and binary_data_size")
            elif size > len(rest):
                raise BadInputError(f"binary_data_size is {size}, with {len(rest)} left: {sent}")
            else:
                tensors[name], rest = binary.from_bytes(rest[:size], datatype, shape), rest[size:]
        except PixrelayError as error:
            raise error.at(f"{key}[{index}]") from None
    if rest:
        raise BadInputError(f"{len(rest)} bytes belong to no tensor: {sent}")
    return document, tensors


def _split(body: bytes, json_length: str | None) -> tuple[Any, memoryview]:
    length = len(body)
    if json_length is not None:
        digits = json_length.isascii() and json_length.isdecimal() and len(json_length) < 20
        if not digits or int(json_length) > len(body):
            raise BadInputError(
                f"{_HEADER} is {quoted(json_length)}, but the body has {len(body)} bytes"
            )
        length = int(json_length)
    try:
        return jsontext.loads(body[:length]), memoryview(body)[length:]
    except BadInputError:
        if json_length is None and b'"binary_data_size"' not in body:
            raise
        raise BadInputError(
            f"{_HEADER} is {json_length or 'missing'}, but the first {length} of the body's "
            f"{len(body)} bytes are not JSON; set it to the length of the JSON"
        ) from None


def _member(parent: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(parent, dict):
        raise BadInputError(f"expected an object with {key}, got {shown(parent)}")
    value = default if parent.get(key) is None else parent[key]
    if not isinstance(value, kind):
        got = "nothing" if value is None else shown(value)
        raise BadInputError(f"{key}: expected {_JSON_NAMES[kind]}, got {got}")
    return value


def _shape(entry: dict[str, Any]) -> list[int]:
    shape = entry.get("shape")
    if isinstance(shape, np.ndarray) and shape.ndim == 1:
        shape = shape[: jsontext.MAX_VALUES].tolist()
    # Some JSON writers send 5 as 5.0.
    if not isinstance(shape, list) or any(type(n) not in (int, float) or n % 1 for n in shape):
        raise BadInputError(f"shape: expected an array of whole numbers, got {shown(shape)}")
    return list(map(int, shape))


def _from_json(data: Any, datatype: str, shape: list[int], is_output: bool) -> Array:
    dtype_of(datatype)
    if data is None:
        raise BadInputError("has neither data nor binary_data_size")
    if datatype == "BYTES":
        return binary.shaped(bytes_tensor(_strings(data)), shape)
    array = jsontext.numbers(data, datatype, nulls=is_output)
    # Flat rows are common and safe. Other nesting that differs from the shape would be scrambled.
    nesting = [size for size in array.shape if size != 1]
    sizes = [size for size in shape if size != 1]
    if len(nesting) > 1 and array.size and nesting[:-1] != sizes[: len(nesting) - 1]:
        raise BadInputError(f"shape is {quoted(shape)}, but data is nested as {list(array.shape)}")
    return binary.shaped(array, shape)


def _strings(data: Any) -> Iterator[bytes]:
    if isinstance(data, str):
        yield data.encode()
    elif isinstance(data, list):
        for item in data:
            yield from _strings(item)
    else:
        raise BadInputError(f"BYTES data: expected strings, got {shown(data)}")
