"""Reads a request's body within its limits, and finds the files in an upload."""

import asyncio
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.types import Message, Receive

from pixrelay.errors import BadInputError, LimitError, quoted
from pixrelay.imaging.payload import media_type
from pixrelay.offload import offload_if
from pixrelay.protocol.v1 import is_base64_image
from pixrelay.server.call import Call
from pixrelay.server.gate import Gate, body_too_large
from pixrelay.settings import MIB, ServerSettings

_MULTIPART_START = re.compile(rb"\s{0,4}--([ -~]{1,70}?)[ \t]*\r\ncontent-", re.IGNORECASE)
_PART_HEADER = re.compile(rb"\ncontent-disposition:", re.IGNORECASE)
_SPARE_FIELDS = 64  # beside the images of an upload
SENDER = "pixrelay.sender"  # the ASGI extension by which our listener gives a Sender


@dataclass(slots=True)
class Sender:
    """What ASGI tells only at the cost of a task and a timer for each request."""

    hung_up: asyncio.Future[None]
    finished: bool = False  # the whole body is here


async def read_body(
    receive: Receive, sender: Sender, call: Call, gate: Gate, settings: ServerSettings
) -> bytes:
    limit = settings.max_body_bytes
    if int(call.headers.get("content-length", 0)) > limit:
        raise body_too_large(limit)
    chunks, size, more = [], 0, True
    while more:
        message = await (receive() if sender.finished else _within(settings.read_timeout, receive))
        if message["type"] == "http.disconnect":
            call.abandoned = True
            raise BadInputError("the body was cut short")
        chunk, more = message["body"], message["more_body"]
        if (size := size + len(chunk)) > limit:
            raise body_too_large(limit)
        gate.hold(call, len(chunk))
        chunks.append(chunk)
    gate.take_slot(call)  # only now, so that slow senders can't use up the slots
    body = b"".join(chunks)
    match coding := call.headers.get("content-encoding", "").lower():
        case "" | "identity":
            return body
        case "gzip" | "x-gzip" | "deflate":
            return await _inflate(body, call, gate, limit)
    raise BadInputError(f"Content-Encoding: expected gzip or deflate, got {quoted(coding)}")


async def _within(seconds: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout(seconds):
            return await receive()
    except TimeoutError:
        raise LimitError(f"the body paused for over {seconds:g} s (--read-timeout)") from None


async def _inflate(data: bytes, call: Call, gate: Gate, limit: int) -> bytes:
    pending, chunks = inflated(data, limit), []
    while chunk := await offload_if(True, next, pending, b""):
        gate.hold(call, len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def inflated(data: bytes, limit: int) -> Iterator[bytes]:
    """A gzip or deflate body in pieces, none empty, so that a bomb is stopped early."""
    # Some clients send deflate without zlib's header. 32 more bits accept gzip's and zlib's alike.
    header = int.from_bytes(data[:2])
    has_header = header == 0x1F8B or (header & 0x8F00 == 0x0800 and header % 31 == 0)
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 32 if has_header else -zlib.MAX_WBITS)
    size = 0
    while not inflater.eof:
        try:
            chunk = inflater.decompress(data, 4 * MIB)
        except zlib.error as error:
            raise BadInputError(f"the body does not match its Content-Encoding: {error}") from None
        if (size := size + len(chunk)) > limit:
            raise body_too_large(limit)
        if chunk:
            yield chunk
        elif not inflater.eof:
            raise BadInputError("the compressed body is cut short")
        data = inflater.unconsumed_tail
    if inflater.unused_data:
        raise BadInputError("the body goes on after its compressed stream ends")


@dataclass
class Part:
    name: str = ""
    is_file: bool = False
    content_type: str = ""
    data: bytes = b""


def is_multipart(body: bytes, content_type: str) -> bool:
    if _MULTIPART_START.match(body):
        return True
    # Text may come before the first boundary.
    return content_type.lower().startswith("multipart/") and _PART_HEADER.search(body) is not None


def multipart_parts(body: bytes, content_type: str, max_images: int) -> list[Part]:
    """The boundary is taken from the body where it shows: clients often get the header wrong."""
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import MultipartParser, parse_options_header

    opening = _MULTIPART_START.match(body)
    declared = parse_options_header(content_type.encode())[1].get(b"boundary", b"")
    boundary = opening[1] if opening else declared
    parts: list[Part] = []
    field, value, data, ended = bytearray(), bytearray(), bytearray(), []

    def begin_part() -> None:
        if len(parts) >= max_images + _SPARE_FIELDS:
            raise LimitError(f"an upload with over {max_images} images (--max-images)")
        parts.append(Part())

    def end_header() -> None:
        if field.lower() == b"content-disposition":
            options = parse_options_header(bytes(value))[1]
            parts[-1].name = options.get(b"name", b"").decode(errors="replace")
            parts[-1].is_file = b"filename" in options
        elif field.lower() == b"content-type":
            parts[-1].content_type = value.decode("latin-1")
        field.clear()
        value.clear()

    def end_part() -> None:
        parts[-1].data = bytes(data)
        data.clear()

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda chunk, start, end: field.extend(chunk[start:end]),
                "on_header_value": lambda chunk, start, end: value.extend(chunk[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda chunk, start, end: data.extend(chunk[start:end]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(body[max(0, body.find(b"--" + boundary)) :])
    except (FormParserError, ValueError, LookupError) as error:
        raise BadInputError(f"not a valid multipart body: {error}") from None
    if not ended or not parts:
        raise BadInputError("the multipart body has no part, or no closing boundary")
    return parts


def uploaded_files(parts: list[Part]) -> list[bytes]:
    """Other fields may stand beside the files; with no file, every field is a payload."""
    files = [
        part
        for part in parts
        # A browser sends an empty file for a field that was left alone.
        if (part.is_file and part.data) or media_type(part.data) or is_base64_image(part.data)
    ]
    return [part.data for part in files or parts]
