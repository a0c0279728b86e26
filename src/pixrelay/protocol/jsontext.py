"""JSON in which arrays of numbers are numpy arrays. With simdjson they never become lists."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from pixrelay.errors import BadInputError, LimitError, quoted
from pixrelay.process.threads import LARGE_TEXT
from pixrelay.tensors import FLOATS, Array, JsonText, cast, datatype_of

try:
    import simdjson

    _ARRAY, _OBJECT = simdjson.Array, simdjson.Object
except ImportError:  # it has no wheels for Python 3.14
    _ARRAY, _OBJECT = list, dict  # type: ignore[assignment]
_HAS_SIMDJSON = not issubclass(_ARRAY, list)

MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # not counting tensors' numbers; each becomes a Python object

_STARTS_AS_JSON = re.compile(
    rb"(?:\xef\xbb\xbf)?[ \t\r\n]*[\[{]|(?:\xff\xfe|\xfe\xff)[ \t\r\n\0]*[\[{]"
)
_LONGEST_EXPLAINED = 2 << 20
_NUMBER_TYPES = ("i", np.int64), ("u", np.uint64), ("d", np.float64)
_BLOCK = 512 << 10
_BYTES_A_NUMBER = 48
_BYTES_AN_OBJECT = 400
_BYTES_A_ROW = 96  # as a list: past MAX_VALUES, only a tensor's rows are read
_TOO_DEEP = f"JSON nested over the fixed limit of {MAX_DEPTH} levels"
_TOO_MANY = (
    f"JSON with more than the fixed limit of {MAX_VALUES} values outside regular arrays of "
    "numbers; send binary tensors"
)


def looks_like_json(body: bytes) -> bool:
    """Content-Type can't be trusted: curl's default is a form, and tritonclient sends none."""
    return _STARTS_AS_JSON.match(body) is not None


def loads(text: bytes, *, arrays: bool = True) -> Any:
    """With `arrays`, every non-empty, regular array of numbers becomes an ndarray."""
    text = as_utf8(text)
    try:
        document = _parse(text)
    except (ValueError, RuntimeError) as error:
        if "depth" in str(error).lower():
            raise LimitError(_TOO_DEEP) from None
        opening = quoted(text[:25].decode(errors="replace"), 24)
        raise BadInputError(
            f"not valid JSON (starts with {opening}): {_reason(text, error)}"
        ) from None
    if arrays:
        reader = _Reader(arrays=True)
        value = reader.read(document, 0)
        # simdjson flattens any nesting, so `[1, [2]]` would pass for `[1, 2]`. We detect that by
        # counting: the text then has more brackets than the reader saw.
        if not reader.made_array or reader.brackets == count(text, "["):
            return value
    return _Reader(arrays=False).read(document, 0)


def plain(text: bytes) -> Any:
    """Parses JSON for users' code, which expects lists where `loads` makes arrays."""
    loads(text)  # for its limits and its messages
    return json.loads(text)


def _parse(text: bytes) -> Any:
    if _HAS_SIMDJSON:
        return simdjson.Parser().parse(text)
    # orjson builds every object at once, so they are counted first. A tensor's rows are among
    # them, hence the margin.
    if count(text, "[") + count(text, "{") + count(text, '"') // 2 > 4 * MAX_VALUES:
        raise LimitError(_TOO_MANY)
    return orjson.loads(text)


def as_utf8(text: bytes) -> bytes:
    # Windows PowerShell writes files as UTF-16.
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeDecodeError):
            return text.decode("utf-16").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def _reason(text: bytes, error: Exception) -> str:
    """simdjson does not say where a fault is, and orjson does."""
    if len(text) <= _LONGEST_EXPLAINED:
        try:
            orjson.loads(text)
        except orjson.JSONDecodeError as located:
            if located.doc.startswith(("NaN", "Infinity", "-Infinity"), located.pos):
                return "JSON has no NaN or Infinity; send a binary tensor"
            return str(located)
    return str(error).partition(": ")[2] or str(error)


def count(text: bytes, character: str) -> int:
    """Several times as fast as `bytes.count`, in blocks that stay in the processor's cache."""
    codes = np.frombuffer(text, np.uint8)
    blocks = (codes[start : start + _BLOCK] for start in range(0, len(codes), _BLOCK))
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def parsed_size(text: bytes) -> int:
    """The peak memory of parsing it, not counting copies of the text. 0 if it is small."""
    if len(text) <= LARGE_TEXT or not looks_like_json(text):
        return 0
    objects = count(text, "[") + count(text, "{") + count(text, '"') // 2
    rows = max(0, objects - MAX_VALUES)
    of_objects = _BYTES_AN_OBJECT * (objects - rows) + _BYTES_A_ROW * rows
    return _BYTES_A_NUMBER * count(text, ",") + of_objects


class _Reader:
    def __init__(self, arrays: bool) -> None:
        self.arrays = arrays
        self.made_array = False
        self.brackets = 0
        self.values = 0

    def read(self, node: Any, depth: int) -> Any:
        if not isinstance(node, (_ARRAY, _OBJECT)):
            if isinstance(node, str) and "[" in node:
                self.brackets += node.count("[")
            return node
        if depth >= MAX_DEPTH:
            raise LimitError(_TOO_DEEP)
        if isinstance(node, _ARRAY):
            if self.arrays and (array := self._numbers(node, depth)) is not None:
                return array
            self.brackets += 1
            self._spend(len(node))
            return [self.read(item, depth + 1) for item in node]
        # Looking a key up is a linear search, so a wide object costs more than its size.
        self._spend(len(node) + len(node) ** 2 // 256)
        try:
            return {key: self.read(node[key], depth + 1) for key in node}
        except KeyError:
            raise BadInputError("a JSON key holds a zero character") from None

    def _spend(self, values: int) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise LimitError(_TOO_MANY)

    def _numbers(self, node: Any, depth: int) -> Array | None:
        shape: list[int] = []
        first: Any = node
        while isinstance(first, _ARRAY) and len(first):
            shape.append(len(first))
            first = first[0]
        is_numeric = type(first) in (int, float) and depth + len(shape) <= MAX_DEPTH
        if not (is_numeric and _is_regular(node, shape)):
            return None
        flat = _flatten(node, len(shape), floats=type(first) is float)
        if flat is not None and len(shape) == 1:
            shape = [flat.size]  # len() stops counting at 2**24
        if flat is None or flat.size != math.prod(shape):
            return None
        self.made_array = True
        self.brackets += sum(math.prod(shape[:level]) for level in range(len(shape)))
        return flat.reshape(shape)


def _flatten(node: Any, rank: int, *, floats: bool) -> Array | None:
    """In the first type that holds every value. None if any of them is not a number."""
    if not _HAS_SIMDJSON:
        for _ in range(rank - 1):
            node = list(itertools.chain.from_iterable(node))
        if not (kinds := set(map(type, node))) <= {int, float}:
            return None
        floats = float in kinds
    for code, dtype in _NUMBER_TYPES[2 if floats else 0 :]:
        with suppress(TypeError, ValueError, OverflowError):
            if _HAS_SIMDJSON:
                return np.frombuffer(node.as_buffer(of_type=code), dtype)
            if dtype is not np.uint64 or min(node) >= 0:  # numpy 1 would wrap a negative round
                return np.array(node, dtype)
    return None


def _is_regular(node: Any, shape: list[int]) -> bool:
    if len(shape) == 1:
        return True
    _, size, *rest = shape
    return all(
        isinstance(row, _ARRAY) and len(row) == size and (not rest or _is_regular(row, shape[1:]))
        for row in node
    )


def numbers(value: Any, datatype: str | None, *, nulls: bool = False) -> Array:
    """Parsed JSON as a tensor of `datatype`. With none, floats are FP32 and integers INT64.

    With `nulls`, null is NaN: `dumps` writes it for any float that is not finite.
    """
    # Check before numpy sees the list, since it would pad every string to the longest.
    kinds = set(map(_kind, _leaves(value)))
    allowed = {"number", "null"} if nulls and datatype in FLOATS else {"number"}
    if not kinds <= allowed and kinds != {"boolean"}:
        stray = next(leaf for leaf in _leaves(value) if _kind(leaf) not in allowed)
        raise BadInputError(f"expected numbers, got {shown(stray)}")
    try:
        array = np.asarray(value, np.float64 if "null" in kinds else None)
    except ValueError:
        raise BadInputError("expected a regular array, got rows of different lengths") from None
    if datatype == "UINT64" and array.dtype == np.float64 and isinstance(value, list):
        array = _as_unsigned(value, array)
    source = datatype_of(array)
    datatype = datatype or ("FP32" if source in FLOATS else source)
    if source == "BOOL" != datatype:
        raise BadInputError(f"expected {datatype}, got true or false")
    if datatype in FLOATS:  # JSON does not tell 1 from 1.0
        array = array.astype(np.float64, copy=False)
    elif source in FLOATS and array.size and np.abs(array).max() >= 2**53:
        raise BadInputError(f"expected {datatype}, got floats too large to be exact")
    return cast(array, datatype)


def _as_unsigned(value: list[Any], floats: Array) -> Array:
    """numpy joins integers from both sides of 2**63 as floats, which loses digits."""
    if all(np.asarray(leaf).dtype.kind in "iu" for leaf in _leaves(value)) and (floats >= 0).all():
        return np.array(value, np.uint64)
    return floats


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _kind(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):
        return "boolean" if leaf.dtype == bool else "number"
    if isinstance(leaf, int | float):
        return "boolean" if isinstance(leaf, bool) else "number"
    return "null" if leaf is None else "other"


def shown(value: Any, limit: int = 60) -> str:
    """Parsed JSON as its sender wrote it, cut short, for use inside a message."""
    if isinstance(value, str):
        return quoted(value, limit)
    try:
        text = dumps(value)[: limit + 1].decode(errors="ignore")
    except TypeError:  # a hook's result
        return quoted(value, limit)
    return text if len(text) <= limit else f"{text[:limit]}..."


def dumps(value: Any) -> bytes:
    """NaN and infinity become null, since JSON has no word for them."""
    return orjson.dumps(value, _convert, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def _convert(value: Any) -> Any:
    if isinstance(value, JsonText):
        return orjson.Fragment(bytes(value))
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.name == "bfloat16":
            return value.astype(np.float32)
        if value.ndim and not value.flags.c_contiguous:
            return np.ascontiguousarray(value)
    if hasattr(value, "tolist"):  # arrays that orjson can't write, and torch's tensors
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"JSON can't hold {type(value).__name__}")
