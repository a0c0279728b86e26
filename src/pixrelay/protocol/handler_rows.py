"""Converts each protocol's request into a TorchServe handler's rows, and its results back."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from pixrelay import errors
from pixrelay.imaging.payload import decode_base64, unwrap_base64
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.binary import Unsized
from pixrelay.protocol.handler import JSON, Field, HandlerReply
from pixrelay.protocol.request import Body
from pixrelay.tensors import Array, JsonText, Tensors, datatype_of, row_count

Row = list[Field]
Reading = Callable[[Tensors, int], list[Row]]

_FORM = "application/x-www-form-urlencoded"
_FORM_START = re.compile(rb"[\w.%+\[\]-]{1,59}=")
_MOST_FIELDS = 1000


def check_count(rows: int, most: int) -> None:
    if rows > most:
        raise errors.LimitError(f"{rows} rows for a handler; the limit is {most} (--max-images)")


def file_field(name: str, data: bytes) -> Field:
    return Field(name, data, JSON if jsontext.looks_like_json(data) else "")


def from_http(body: Body, content_type: str) -> Row:
    """As TorchServe's own route makes it."""
    query = _form_fields(body.query or b"")
    if body.parts:
        return query + [
            Field(part.name or "data", part.data, _bare(part.content_type) if part.is_file else "")
            for part in body.parts
        ]
    if _bare(content_type) != _FORM:
        return [*query, Field("body", body.data, _bare(content_type))]
    if _FORM_START.match(body.data):
        return query + _form_fields(body.data)
    return [*query, file_field("body", body.data)]  # curl labels any body as a form


def _bare(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _form_fields(text: bytes) -> Row:
    if text.count(b"&") >= _MOST_FIELDS:
        raise errors.LimitError(f"a form with more than the fixed limit of {_MOST_FIELDS} fields")
    # Latin-1 keeps every byte.
    pairs = parse_qsl(text.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [
        Field(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1"))
        for name, value in pairs
    ]


def from_instances(text: bytes, most: int) -> list[Row]:
    """Each of v1's instances is a row, with all its keys."""
    document = jsontext.plain(text)
    given = document if isinstance(document, dict) else {}
    instances = given.get("instances", given.get("inputs"))
    if isinstance(instances, dict) and len(instances) == 1:  # the lone input, by any name
        (instances,) = instances.values()
    if not isinstance(instances, list) or not instances:
        raise errors.BadInputError(
            f'expected {{"instances": [...]}}, got {errors.quoted(document)}'
        )
    check_count(len(instances), most)
    return [_instance_fields(instance) for instance in instances]


def _instance_fields(instance: Any) -> Row:
    if not isinstance(instance, dict) or "b64" in instance:
        return [_json_field("body", instance)]
    fields = [_json_field(name, value) for name, value in instance.items()]
    if instance.keys() & {"data", "body"}:
        return fields
    # Most handlers look under those two names only.
    files = [field.data for field in fields if field.content_type != JSON]
    return [*fields, Field("body", files[0]) if len(files) == 1 else _json_field("body", instance)]


def _json_field(name: str, value: Any) -> Field:
    if isinstance(value, dict) and isinstance(value.get("b64"), str):
        return Field(name, decode_base64(value["b64"].encode()))
    if isinstance(value, str) and (file := unwrap_base64(text := value.encode())) is not text:
        return Field(name, file)
    return Field(name, jsontext.dumps(value), JSON)


def from_tensors(inputs: Tensors, most: int) -> list[Row]:
    if not (rows := row_count(inputs)):
        raise errors.BadInputError("expected the same number of rows in every input, at least one")
    check_count(rows, most)
    named = inputs if len(inputs) > 1 else {"body": next(iter(inputs.values()))}
    return [[_tensor_field(k, v[i : i + 1]) for k, v in named.items()] for i in range(rows)]


def _tensor_field(name: str, row: Array) -> Field:
    if row.dtype == object and row.size == 1:
        return file_field(name, unwrap_base64(row.item()))
    return Field(name, jsontext.dumps(v1.rows_of({name: row})[0]), JSON)


def from_envelope(inputs: Tensors, most: int) -> list[Row]:
    """Makes rows as TorchServe's v2 envelope does: one for each input, with its name and shape."""
    if not all(array.size for array in inputs.values()):
        raise errors.BadInputError("expected at least one value in every input")
    check_count(sum(a.size if a.dtype == object else 1 for a in inputs.values()), most)
    return [row for name, array in inputs.items() for row in _described(name, array)]


def _described(name: str, array: Array) -> list[Row]:
    shape = [-1] if isinstance(array, Unsized) else array.shape
    about = {"name": name, "shape": shape, "datatype": datatype_of(array)}
    fields = [Field(key, jsontext.dumps(value), JSON) for key, value in about.items()]
    if array.dtype == object:  # TorchServe drops all but the first
        return [[*fields, Field("data", element, "text/plain")] for element in array.flat]
    return [[*fields, Field("data", jsontext.dumps(array), JSON)]]


def readings(inputs: Tensors) -> tuple[Reading, ...]:
    """The ways to make rows of tensors, likeliest first. An archive doesn't say which it takes."""
    first, *others = arrays = list(inputs.values())
    is_image = first.dtype != object and first.ndim == 3 and len(first) in (1, 3) and not others
    if is_image or any(isinstance(array, Unsized) for array in arrays):
        return from_envelope, from_tensors
    if first.dtype == object and first.ndim and not others:  # a list of payloads
        return (from_tensors,)
    return from_tensors, from_envelope


def to_element(reply: HandlerReply) -> bytes:
    """A handler's result as an element of a BYTES output. Its failure is raised."""
    if reply.status >= 400:
        message = reply.body[:1000].decode(errors="replace")
        if reply.kind != "error":
            message = f"the handler set status {reply.status}: {message}"
        is_ours = reply.status == errors.StaleModelError.http_status  # 412 would trigger a retry
        raise errors.from_http_status(400 if is_ours else reply.status, message)
    if reply.kind == "json":
        return JsonText(reply.body)
    if "json" in reply.headers.get("content-type", "") and jsontext.looks_like_json(reply.body):
        with suppress(errors.PixrelayError):
            jsontext.loads(reply.body)
            return JsonText(reply.body)
    return reply.body
