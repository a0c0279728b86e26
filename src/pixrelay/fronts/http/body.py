"""Reads a request's body within its limits."""

import asyncio
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.types import Message, Receive

from pixrelay.errors import BadInputError, LimitError, quoted
from pixrelay.process.threads import offload_if
from pixrelay.serving.admission import BUFFER_COPIES, body_too_large
from pixrelay.serving.call import Call
from pixrelay.settings import MIB, ServerSettings

SENDER = "pixrelay.sender"  # the ASGI extension by which our listener gives a Sender


@dataclass(slots=True)
class Sender:
    """The sender's state. Getting it through ASGI would cost each request a task and a timer."""

    hung_up: asyncio.Future[None]
    finished: bool = False  # the whole body is here


async def read_body(
    receive: Receive, sender: Sender, call: Call, settings: ServerSettings
) -> bytes:
    limit = settings.max_body_bytes
    if (declared := int(call.headers.get("content-length", 0))) > limit:
        raise body_too_large(limit)
    call.ticket.admission.account.check_size(BUFFER_COPIES * declared)
    chunks, size, more = [], 0, True
    while more:
        message = await (receive() if sender.finished else _within(settings.read_timeout, receive))
        if message["type"] == "http.disconnect":
            call.abandoned = True
            raise BadInputError("the body was cut short")
        chunk, more = message["body"], message["more_body"]
        if (size := size + len(chunk)) > limit:
            raise body_too_large(limit)
        call.ticket.claim(BUFFER_COPIES * len(chunk), buffered=len(chunk))
        chunks.append(chunk)
    call.ticket.admission.admit(call.ticket)  # only now, so that slow senders can't fill the server
    body = b"".join(chunks)
    match coding := call.headers.get("content-encoding", "").lower():
        case "" | "identity":
            return body
        case "gzip" | "x-gzip" | "deflate":
            return await _inflate(body, call, limit)
    raise BadInputError(f"Content-Encoding: expected gzip or deflate, got {quoted(coding)}")


async def _within(seconds: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout(seconds):
            return await receive()
    except TimeoutError:
        raise LimitError(f"the body paused for over {seconds:g} s (--read-timeout)") from None


async def _inflate(data: bytes, call: Call, limit: int) -> bytes:
    pending, chunks = inflated(data, limit), []
    while chunk := await offload_if(True, next, pending, b""):
        call.ticket.claim(BUFFER_COPIES * len(chunk), buffered=len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def inflated(data: bytes, limit: int) -> Iterator[bytes]:
    """Yields a gzip or deflate body in non-empty chunks, so that a zip bomb is stopped early."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)  # 32 accepts gzip's header and zlib's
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
