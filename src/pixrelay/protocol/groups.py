"""Our own gRPC service, by which a transformer sends several requests in one call.

`Infer` takes one message of ModelInferRequests, and streams messages of their replies as they
are ready. `Cancel` ends one of those requests, and says which in its metadata alone.

A message is a four-byte length, a JSON head of that length, and the bodies. The head lists each
body's size and headers. Protobuf would copy the bodies twice, and leave their floats unaligned.
"""

from collections.abc import Sequence

import orjson

from pixrelay.errors import BadInputError, LimitError
from pixrelay.protocol.binary import Buffer
from pixrelay.protocol.headers import IDENTIFIERS, TIMEOUT, Headers

SERVICE = "pixrelay.v1.Groups"
EXTENSION = "pixrelay_groups"  # in the metadata of a server that has the service
GROUP = "x-pixrelay-group"  # a random name for the call, by which `Cancel` finds it
MEMBER = "x-pixrelay-member"  # a request's index in its group
MOST_MEMBERS = 64

_LONGEST_HEAD = 256 << 10
_ALIGNMENT = 8
_OWN = (*IDENTIFIERS, TIMEOUT)

Part = tuple[Headers, Sequence[Buffer]]  # its body is in pieces


def own_headers(headers: Headers) -> dict[str, str]:
    """The headers that a member may set. The rest belong to the call, where a proxy sees them."""
    return {k: v for k, v in headers.items() if k in _OWN or k.startswith("x-pixrelay-")}


def encode(parts: Sequence[Part]) -> bytes:
    sizes = [sum(map(len, body)) for _, body in parts]
    head = orjson.dumps([(size, headers) for size, (headers, _) in zip(sizes, parts, strict=True)])
    pieces: list[Buffer] = [len(head).to_bytes(4, "little"), head, _padding(4 + len(head))]
    for size, (_, body) in zip(sizes, parts, strict=True):
        pieces += *body, _padding(size)
    return b"".join(pieces)


def decode(message: bytes) -> list[tuple[dict[str, str], memoryview]]:
    view, end = memoryview(message), 4 + int.from_bytes(message[:4], "little")
    if end > _LONGEST_HEAD:
        raise LimitError(f"a group's head is over the fixed limit of {_LONGEST_HEAD} bytes")
    try:
        head = orjson.loads(view[4:end])
    except orjson.JSONDecodeError:
        head = None
    if not (isinstance(head, list) and head):
        raise BadInputError("not a valid group: its head must be a list in JSON")
    if len(head) > MOST_MEMBERS:
        raise LimitError(f"a group of {len(head)}; the fixed limit is {MOST_MEMBERS}")
    parts = []
    for entry in head:
        match entry:
            case [int(size), dict(headers)] if size >= 0 and _are_texts(headers):
                start = end + -end % _ALIGNMENT
                parts.append((headers, view[start : (end := start + size)]))
            case _:
                raise BadInputError("not a valid group: expected a size and headers for each body")
    if end + -end % _ALIGNMENT != len(message):
        raise BadInputError("not a valid group: its bodies don't have the sizes that it states")
    return parts


def _are_texts(headers: dict[str, object]) -> bool:
    return all(isinstance(value, str) for value in headers.values())


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)
