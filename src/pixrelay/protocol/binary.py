"""A tensor as raw bytes, the same in REST's binary extension and in gRPC's raw contents.

Little-endian, row-major and unpadded. A BYTES element is a uint32 length, then its content.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import BadInputError, LimitError, quoted
from pixrelay.protocol.jsontext import MAX_DEPTH, MAX_VALUES
from pixrelay.tensors import Array, bytes_tensor, dtype_of

Buffer = bytes | memoryview


class Unsized(np.ndarray[Any, np.dtype[Any]]):
    """A BYTES tensor that came with the shape [-1], as TorchServe's v2 callers send a file."""


def element_count(shape: Sequence[int]) -> int:
    """Validates a declared shape. It is never used to allocate, so the data must back it."""
    if len(shape) > MAX_DEPTH:
        raise LimitError(f"a shape of {len(shape)} dimensions; the fixed limit is {MAX_DEPTH}")
    if not all(0 <= size < 2**63 for size in shape):
        raise BadInputError(f"shape {quoted(list(shape))} has a negative size, or one beyond INT64")
    if 0 in shape and math.prod(filter(None, shape)) > MAX_VALUES:
        raise LimitError(f"shape {quoted(list(shape))} is empty, with over {MAX_VALUES} rows")
    return math.prod(shape)


def shaped(flat: Array, shape: Sequence[int]) -> Array:
    if flat.dtype == object and list(shape) == [-1]:
        return flat.view(Unsized)
    if flat.size != (wanted := element_count(shape)):
        raise BadInputError(f"shape {list(shape)} needs {wanted} elements, got {flat.size}")
    return flat.reshape(shape)


def to_bytes(array: Array) -> Buffer:
    if array.dtype == object:
        return b"".join(
            piece for item in array.flat for piece in (len(item).to_bytes(4, "little"), item)
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_bytes(data: Buffer, datatype: str, shape: Sequence[int]) -> Array:
    if datatype == "BYTES" and list(shape) == [-1]:
        return shaped(bytes_tensor(_elements(data, _count_elements(data))), shape)
    dtype, count = dtype_of(datatype), element_count(shape)
    if datatype == "BYTES":
        if count > MAX_VALUES:
            raise LimitError(f"{count} BYTES elements; the fixed limit is {MAX_VALUES}")
        return shaped(bytes_tensor(_elements(data, count)), shape)
    if len(data) != count * dtype.itemsize:
        raise BadInputError(
            f"{datatype} {list(shape)} needs {count * dtype.itemsize} bytes, got {len(data)}"
        )
    if datatype == "BOOL":  # numpy's booleans must be exactly 0 or 1
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if array.flags.aligned else array.copy()


def _count_elements(data: Buffer) -> int:
    end = 0
    for count in range(MAX_VALUES + 1):
        if end >= len(data):
            return count
        end += 4 + int.from_bytes(data[end : end + 4], "little")
    raise LimitError(f"more BYTES elements than the fixed limit of {MAX_VALUES}")


def _elements(data: Buffer, count: int) -> Iterator[bytes]:
    end = 0
    for index in range(count):
        start = end + 4
        end = start + int.from_bytes(data[start - 4 : start], "little")
        if end > len(data):
            raise BadInputError(
                f"BYTES element {index} runs past the {len(data)} bytes sent; "
                "each is a 4-byte little-endian length, then its content"
            )
        yield bytes(data[start:end])
    if end != len(data):
        raise BadInputError(f"{len(data) - end} bytes are left after {count} BYTES elements")
