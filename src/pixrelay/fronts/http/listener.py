"""uvicorn, with bounds on slow senders and readers, and with our own signal handling."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from pixrelay.errors import BadInputError, LimitError, PixrelayError
from pixrelay.fronts.certificate import Certificate
from pixrelay.fronts.http.app import create_app
from pixrelay.fronts.http.body import SENDER, Sender
from pixrelay.protocol import jsontext
from pixrelay.serving.admission import MAX_HEADER_BYTES
from pixrelay.serving.data_plane import DataPlane

_HEADERS_TOO_LARGE = f"headers over the fixed limit of {MAX_HEADER_BYTES} bytes"
_H2C = b"\r\nUpgrade: h2c"
_HEAD_END = b"\r\n\r\n"
_MAX_PIPELINED = 32  # requests that wait behind another on their connection
_KEEP_ALIVE = 75  # longer than the idle timeouts of load balancers, so that they close first
_SHORTEST_DRAIN = 0.1  # time to send Connection: close, as a bare close would race with a request
_CLOSE_GRACE = 1.0  # for a request that is on its way when the ports close


class _Connection(HttpToolsProtocol):
    """Limits what no route sees: headers, the body of a refused request, and unread replies."""

    plane: DataPlane
    _timer: asyncio.TimerHandle | None = None
    _release_reply: Callable[[], None] | None = None
    _in_head = _in_body = False
    _ignores_input = False  # no further request on this connection is read
    _framing = 0  # bytes of headers, chunk sizes and trailers since the last byte of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._hung_up = self.loop.create_future()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._reply_taken()
        self._hung_up.set_result(None)
        self.pipeline.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Java's client offers HTTP/2 by default, and httptools would then drop the body.
        head_end = -1 if self._in_body else data.find(_HEAD_END)
        if not self._in_body and data.find(_H2C, 0, head_end) >= 0:
            data = data.replace(_H2C, b"\r\nIgnored: h2c", 1)
        rest = memoryview(data)
        while rest and not (self._ignores_input or self.transport.is_closing()):
            # Feed headers only up to their limit, since only the parser knows where they end.
            size = len(rest) if self._in_body else MAX_HEADER_BYTES - self._framing
            if head_end >= 0:  # so that the body stays in one piece
                size, head_end = min(size, head_end + len(_HEAD_END)), -1
            piece, rest = rest[:size], rest[size:]
            self._framing += len(piece)
            super().data_received(piece)  # type: ignore[arg-type]
            if self._framing >= MAX_HEADER_BYTES:
                self._refuse(LimitError(_HEADERS_TOO_LARGE))
        if self._in_head:
            self._start_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._sender = Sender(self._hung_up)
        self.scope["extensions"] = {SENDER: self._sender}  # type: ignore[dict-item]
        self._in_head = True

    def on_headers_complete(self) -> None:
        self._in_head, self._in_body, self._framing = False, True, 0
        self._stop_timer()
        if len(self.pipeline) >= _MAX_PIPELINED:  # the client must resend the rest
            self._ignores_input, self.cycle.keep_alive = True, False
            return
        super().on_headers_complete()
        self.cycle.transport = _ReplyTransport(self)  # type: ignore[assignment]
        if self.parser.should_upgrade():  # the parser would take its body for another request
            self._ignores_input, self.cycle.keep_alive = True, False

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        if self._is_request_dropped():
            return
        cycle = self.cycle
        if not (cycle.body or cycle.response_complete):  # uvicorn would copy the first piece twice
            cycle.body, body = body, b""  # type: ignore[assignment]
        elif isinstance(cycle.body, bytes):
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_request_dropped():
            return
        self._in_body, self._framing, self._sender.finished = False, 0, True
        self._stop_timer()
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # or a hang-up would go unseen
        if self.cycle.response_complete and not self.cycle.keep_alive:
            self.transport.close()
        elif self.cycle.response_complete and not self.timeout_keep_alive_task:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.is_discarding():
            self._start_timer()

    def _is_request_dropped(self) -> bool:
        return self.scope is not self.cycle.scope

    def is_discarding(self) -> bool:
        """Whether a request was answered before all of its body had come."""
        return self._in_body and self.cycle.response_complete

    def pause_writing(self) -> None:
        super().pause_writing()
        size = self.transport.get_write_buffer_size()
        self._release_reply = self.plane.hold_unsent(size, self.transport.abort)

    def resume_writing(self) -> None:
        self._reply_taken()
        super().resume_writing()

    def shutdown(self) -> None:
        if self.cycle is None or self._framing or self.is_discarding():
            self.loop.call_later(_CLOSE_GRACE, super().shutdown)
        else:
            super().shutdown()

    def send_400_response(self, msg: str) -> None:
        self._refuse(BadInputError("not a valid HTTP/1.1 request; gRPC has a port of its own"))

    def _reply_taken(self) -> None:
        if self._release_reply:
            self._release_reply()
            self._release_reply = None

    def _start_timer(self) -> None:
        timeout = self.plane.settings.read_timeout
        self._timer = self._timer or self.loop.call_later(timeout, self._timed_out, timeout)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _timed_out(self, timeout: float) -> None:
        if self._framing and not self._in_body:
            self._refuse(LimitError(f"the headers took over {timeout:g} s (--read-timeout)"))
        self.transport.close()

    def _refuse(self, error: PixrelayError) -> None:
        if self.transport.is_closing():
            return
        body = jsontext.dumps({"error": str(error)})
        self.transport.write(
            b"%bcontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
            % (STATUS_LINE[error.http_status], len(body), body)
        )
        self.transport.close()


class _ReplyTransport:
    def __init__(self, connection: _Connection) -> None:
        self._connection = weakref.ref(connection)
        self._transport = connection.transport
        self._head: bytes | None = b"" if connection.scope["method"] == "HEAD" else None
        self.is_closing = self._transport.is_closing

    def write(self, data: bytes) -> None:
        """Holds the headers until the body, so that there is one system call and one wake-up."""
        if self.is_closing():  # uvicorn reports a hang-up only to the last pipelined request
            return
        if self._head is None and not data.startswith(STATUS_LINE[100]):
            self._head = data
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)

    def close(self) -> None:
        """Defers closing while the caller is still sending, as the reset would lose the reply."""
        if not ((connection := self._connection()) and connection.is_discarding()):
            self._transport.close()


class HttpServer(uvicorn.Server):
    def __init__(self, plane: DataPlane, certificate: Certificate | None) -> None:
        settings = plane.settings
        config = uvicorn.Config(
            create_app(plane),
            http=type("Connection", (_Connection,), {"plane": plane}),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=int(settings.request_timeout) + 1,
        )
        config.load()
        config.ssl = certificate.for_http() if certificate else None
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def drain(self, delay: float) -> None:
        """Serve for `delay` more seconds, asking each client to reconnect; then finish up."""
        self.config.timeout_lame_duck = max(delay, _SHORTEST_DRAIN)  # type: ignore[assignment]
        self.should_exit = True
