"""The Open Inference Protocol's gRPC messages, to and from tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from pixrelay.errors import BadInputError, LimitError, PixrelayError, quoted
from pixrelay.protocol import binary, options
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.jsontext import MAX_VALUES
from pixrelay.protocol.request import Request, RequestedOutput, timeout_of
from pixrelay.tensors import Array, Tensors, bytes_tensor, cast, datatype_of, dtype_of

M = TypeVar("M", bound=Message)
SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

MAX_FIELDS = 4096  # two bytes on the wire can expand to a whole tensor record in memory
_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf's wire types
_FIXED_SIZES = {1: 8, 5: 4}
_COPIES = 3
_BYTES_A_PARSED_BYTE = 48
_BLOCK = 1 << 16  # values that are Python objects at one time


def _key(kind: type[Message], field: str) -> int:
    return int(kind.DESCRIPTOR.fields_by_name[field].number) << 3 | _LENGTH_DELIMITED


_INPUT = _key(pb.ModelInferRequest, "inputs")
_RAW_INPUT = _key(pb.ModelInferRequest, "raw_input_contents")
_RAW_OUTPUT = _key(pb.ModelInferResponse, "raw_output_contents")
_TYPED = _key(pb.ModelInferRequest.InferInputTensor, "contents")
_COPIED = {_key(pb.InferTensorContents, f"{kind}_contents") for kind in ("fp32", "fp64", "bytes")}

# The field of InferTensorContents for each datatype, and the type of the field's own elements.
_CONTENTS = {
    "BOOL": ("bool_contents", "BOOL"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "INT32")),
    "INT64": ("int64_contents", "INT64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "UINT32")),
    "UINT64": ("uint64_contents", "UINT64"),
    "FP32": ("fp32_contents", "FP32"),
    "FP64": ("fp64_contents", "FP64"),
    "BYTES": ("bytes_contents", "BYTES"),
}


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise BadInputError(f"not a valid {kind.DESCRIPTOR.name}") from None


@dataclass(frozen=True, slots=True)
class SplitRequest:
    """A ModelInferRequest with its raw contents left in place: protobuf would copy them twice."""

    fields: bytes  # all the others
    raw: list[memoryview]


def split_request(data: binary.Buffer) -> SplitRequest:
    others: list[memoryview] = []
    raw: list[memoryview] = []
    for count, (key, whole, content) in enumerate(_fields(memoryview(data))):
        if count == MAX_FIELDS:
            raise LimitError(
                f"a request with over the fixed limit of {MAX_FIELDS} tensors and parameters"
            )
        if key == _RAW_INPUT:
            raw.append(content)
        else:
            others.append(whole)
    return SplitRequest(b"".join(others), raw)


def parsed_size(split: SplitRequest) -> int:
    """The most memory that `decode_request` takes. Packed floats and files are only copied."""
    contents = (
        field
        for key, _, tensor in _fields(memoryview(split.fields))
        if key == _INPUT
        for key, _, typed in islice(_fields(tensor), MAX_FIELDS)
        if key == _TYPED
        for field in _fields(typed)
    )
    copied = sum(len(data) for key, _, data in islice(contents, MAX_FIELDS) if key in _COPIED)
    return _COPIES * copied + _BYTES_A_PARSED_BYTE * (len(split.fields) - copied)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yields each protobuf field's key, its whole encoding, and its content."""
    end = 0
    while (start := end) < len(message):
        key, content = _read_varint(message, start)
        if key & 7 == _LENGTH_DELIMITED:
            size, content = _read_varint(message, content)
            end = content + size
        elif key & 7 == _VARINT:
            _, end = _read_varint(message, content)
        else:
            end = content + _FIXED_SIZES.get(key & 7, len(message))
        if end > len(message):
            raise BadInputError("not a valid ModelInferRequest")
        yield key, message[start:end], message[content:end]


def decode_request(split: SplitRequest) -> tuple[str, str, Request]:
    """With the model's name and version."""
    message = parse(pb.ModelInferRequest, split.fields)
    if not message.inputs:
        raise BadInputError("inputs: expected at least one tensor")
    parameters = _values(message.parameters)
    request = Request(
        _read(message.inputs, split.raw, "inputs"),
        {o.name: RequestedOutput.from_parameters(_values(o.parameters)) for o in message.outputs},
        id=message.id,
        binary=bool(split.raw),
        timeout=timeout_of(parameters),
        options=options.from_parameters(parameters) if parameters else {},
    )
    return message.model_name, message.model_version, request


def encode_response(head: dict[str, Any], outputs: Tensors, request: Request) -> bytes:
    """Answers in the request's form, raw or typed. tritonclient reads only raw contents."""
    message = pb.ModelInferResponse(**head)
    if request.binary or any(datatype_of(array) not in _CONTENTS for array in outputs.values()):
        return b"".join(_with_raw_contents(message, message.outputs, _RAW_OUTPUT, outputs))
    for name, array in outputs.items():
        tensor = message.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        field, flat = getattr(tensor.contents, _CONTENTS[tensor.datatype][0]), array.reshape(-1)
        for start in range(0, max(flat.size, 1), _BLOCK):
            field.extend(flat[start : start + _BLOCK].tolist())
    return message.SerializeToString()


def encode_request(
    model: str, version: str, inputs: Tensors, parameters: options.Options | None = None
) -> bytes:
    return b"".join(request_pieces(model, version, inputs, parameters))


def request_pieces(
    model: str, version: str, inputs: Tensors, parameters: options.Options | None
) -> list[binary.Buffer]:
    message = pb.ModelInferRequest(model_name=model, model_version=version)
    for name, text in (parameters or {}).items():
        message.parameters[name].string_param = text
    return _with_raw_contents(message, message.inputs, _RAW_INPUT, inputs)


def decode_response(data: bytes) -> Tensors:
    message = parse(pb.ModelInferResponse, data)
    return _read(message.outputs, message.raw_output_contents, "outputs")


def _with_raw_contents(
    message: Message, listed: Any, key: int, tensors: Tensors
) -> list[binary.Buffer]:
    """Writes each tensor as a field by hand: one copy, where protobuf would make four."""
    pieces: list[binary.Buffer] = []
    for name, array in tensors.items():
        listed.add(name=name, datatype=datatype_of(array), shape=array.shape)
        data = binary.to_bytes(array)
        pieces += _varint(key), _varint(len(data)), data
    # Raw contents go first: an image's key and length take four bytes, so its floats are aligned.
    return [*pieces, message.SerializeToString()]


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if start < len(data) and data[start] < 0x80:
        return data[start], start + 1
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise BadInputError("not a valid ModelInferRequest")


def _values(parameters: Mapping[str, pb.InferParameter]) -> dict[str, Any]:
    return {key: value for key in parameters for _, value in parameters[key].ListFields()}


def _read(listed: Sequence[Any], raw: Sequence[binary.Buffer], key: str) -> Tensors:
    if raw and len(raw) != len(listed):
        raise BadInputError(
            f"{len(listed)} {key} but {len(raw)} raw contents; send all of them raw, or none"
        )
    tensors: Tensors = {}
    for index, tensor in enumerate(listed):
        try:
            if tensor.name in tensors:
                raise BadInputError(f"the name {quoted(tensor.name)} is used twice")
            if not raw:
                tensors[tensor.name] = _from_contents(tensor)
            elif tensor.contents.ListFields():
                raise BadInputError("has both contents and raw contents")
            else:
                tensors[tensor.name] = binary.from_bytes(
                    raw[index], tensor.datatype, tensor.shape[:]
                )
        except PixrelayError as error:
            raise error.at(f"{key}[{index}]") from None
    return tensors


def _from_contents(tensor: Any) -> Array:
    dtype_of(tensor.datatype)
    if tensor.datatype not in _CONTENTS:
        raise BadInputError(f"{tensor.datatype} has no typed contents; send it raw")
    field, field_type = _CONTENTS[tensor.datatype]
    for filled, _ in tensor.contents.ListFields():
        if filled.name != field:
            raise BadInputError(f"{tensor.datatype} belongs in {field}, got {filled.name}")
    values = getattr(tensor.contents, field)
    if field_type == "BYTES":
        if len(values) > MAX_VALUES:
            raise LimitError(f"{len(values)} BYTES elements; the fixed limit is {MAX_VALUES}")
        flat = bytes_tensor(values)
    elif field_type in ("FP32", "FP64"):  # packed floats are their own bytes, at the message's end
        dtype, packed = dtype_of(field_type), type(tensor.contents)()
        packed.CopyFrom(tensor.contents)
        packed.DiscardUnknownFields()
        data = packed.SerializeToString()
        flat = np.frombuffer(data, dtype, offset=len(data) - len(values) * dtype.itemsize).copy()
    else:
        flat = cast(np.fromiter(values, dtype_of(field_type), len(values)), tensor.datatype)
    return binary.shaped(flat, tensor.shape)
