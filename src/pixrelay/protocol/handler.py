"""A TorchServe handler's requests and replies, each packed into one BYTES element.

In that form they cross any hop and the batcher like other rows. An element is a signature, the
length of a JSON head, the head, and the bodies that the head lists.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self

import orjson

from pixrelay.errors import BadInputError
from pixrelay.tensors import Array

PLATFORM = "torchserve_handler"  # in the metadata of a model that speaks this
JSON = "application/json"
SIGNATURE = b"\xffpixrelay-handler-1"  # with the version of this layout


class Field(NamedTuple):
    """One key of the dict that a handler gets. Its content type says how to read the data."""

    name: str
    data: bytes
    content_type: str = ""


@dataclass(frozen=True)
class HandlerRequest:
    fields: list[Field]
    headers: dict[str, str]
    id: str
    native: bool  # it came by TorchServe's own route, and not as a row of v1 or v2
    exact: bool = False  # the handler gets only these fields, as for a native request

    def pack(self) -> bytes:
        listed = [(name, content_type, len(data)) for name, data, content_type in self.fields]
        # Older predictors expect four items, so `exact` is sent as a null `native`.
        head = (listed, self.headers, self.id, None if self.exact else self.native)
        return _pack(head, *(field.data for field in self.fields))

    @classmethod
    def unpack(cls, element: bytes) -> Self:
        try:
            (listed, headers, id, native), start = _head(element)
            spans = pairwise(accumulate((size for _, _, size in listed), initial=start))
            fields = [
                Field(str(name), element[slice(*span)], str(content_type))
                for (name, content_type, _), span in zip(listed, spans, strict=True)
            ]
            headers = {k: str(v) for k, v in headers.items()}
            return cls(fields, headers, str(id), bool(native), exact=native is None)
        except (ValueError, TypeError, AttributeError):
            raise BadInputError("expected a request that a pixrelay transformer packed") from None


@dataclass(frozen=True)
class HandlerReply:
    body: bytes
    kind: Literal["json", "text", "bytes", "error"]  # error: the body is a message
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

    def pack(self) -> bytes:
        return _pack((self.kind, self.status, self.headers), self.body)

    @classmethod
    def unpack(cls, element: bytes) -> Self:
        head, start = _head(element)
        return cls(element[start:], *head)


def is_packed(rows: Array) -> bool:
    return rows.dtype == object and rows.size > 0 and rows.flat[0].startswith(SIGNATURE)


def _pack(head: tuple[Any, ...], *bodies: bytes) -> bytes:
    text = orjson.dumps(head)
    return b"".join((SIGNATURE, len(text).to_bytes(4), text, *bodies))


def _head(element: bytes) -> tuple[Any, int]:
    start = len(SIGNATURE) + 4
    end = start + int.from_bytes(element[start - 4 : start])
    return orjson.loads(element[start:end]), end
