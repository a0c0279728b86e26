"""A tensor is a numpy array. BYTES tensors are object arrays whose elements are `bytes`."""

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pixrelay.errors import BadInputError, quoted

Array = NDArray[Any]
Tensors = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
FLOATS = frozenset({"FP16", "FP32", "FP64", "BF16"})
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


class JsonText(bytes):
    """A BYTES element that holds JSON. v1 embeds it as a value; v2 sends the text."""


def dtype_of(datatype: object) -> np.dtype[Any]:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise BadInputError(f"unknown datatype {quoted(datatype)}; use one of {', '.join(DTYPES)}")
    return DTYPES[datatype]


def datatype_of(array: Array) -> str:
    try:
        return _DATATYPES[array.dtype]
    except KeyError:
        raise BadInputError(f"no protocol datatype can hold {array.dtype}") from None


def bytes_tensor(elements: Iterable[bytes]) -> Array:
    """A one-dimensional BYTES tensor. `np.array` would strip trailing zero bytes."""
    return np.fromiter(elements, dtype=object)


def encoded(texts: Array) -> Array:
    """An array of strings or bytes, as a BYTES tensor of the same shape."""
    elements = (bytes(t) if isinstance(t, bytes) else str(t).encode() for t in texts.flat)
    return bytes_tensor(elements).reshape(texts.shape)


def cast(array: Array, datatype: str) -> Array:
    """`array` as `datatype`. A float may round to a narrower float; no other value may change."""
    source = datatype_of(array)
    if source == datatype:
        return array
    if "BYTES" in (source, datatype):
        raise BadInputError(f"expected {datatype}, got {source}")
    with np.errstate(all="ignore"):
        result = array.astype(DTYPES[datatype])
        if source in FLOATS and datatype in FLOATS:
            changed = np.isinf(result)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            # A round trip hides a wrap between signed and unsigned, so compare signs too.
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if changed.any():
        raise BadInputError(
            f"expected {datatype}, got {array[changed].flat[0]}, which it can't hold"
        )
    return result


def element_total(tensors: Tensors) -> int:
    return sum(array.size for array in tensors.values())


def byte_total(tensors: Tensors) -> int:
    return sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in tensors.values())


def row_count(tensors: Tensors) -> int | None:
    """The first dimension that all the tensors share, if there is one."""
    counts = {len(array) if array.ndim else None for array in tensors.values()}
    return counts.pop() if len(counts) == 1 else None


def rows_between(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: array[start:stop] for name, array in tensors.items()}


def as_one_row(outputs: Tensors) -> Tensors:
    """Gives an unbatched model's outputs for one image a batch dimension of 1."""
    return {name: a if a.shape[:1] == (1,) else a[np.newaxis] for name, a in outputs.items()}


def joined(parts: Sequence[Tensors]) -> Tensors:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def ranked(row: Array, k: int) -> list[int]:
    """The indexes of the `k` highest values, highest first. Equal ones come in index order."""
    threshold = np.partition(row, -k)[-k] if k < len(row) else -np.inf
    best = (~(row < threshold)).nonzero()[0]  # NaN is kept, and comes last
    indexes: list[int] = best[(-row[best]).argsort(kind="stable")[:k]].tolist()
    return indexes
