"""uvicorn, with bounds on slow or oversized headers, and with our own signal handling."""

import asyncio
import ssl
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pixrelay.errors import LimitError, StartupError
from pixrelay.protocol import jsontext
from pixrelay.server.http.app import create_app
from pixrelay.server.service import Service

MAX_HEADER_BYTES = 64 << 10
_KEEP_ALIVE = 75  # longer than the idle timeouts of load balancers, so that they close first
_SHORTEST_DRAIN = 0.1  # lets a busy connection be told to close, where a bare close would race


class _Connection(HttpToolsProtocol):
    """Times the bytes that no handler waits for: the headers, and a refused request's body."""

    read_timeout: float
    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = 0  # None inside a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            end = data.find(b"\r\n\r\n")
            self._header_bytes += len(data) if end < 0 else end
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(f"headers over the fixed limit of {MAX_HEADER_BYTES} bytes")
                return
            # Java's client offers HTTP/2 by default, and httptools would then drop the body.
            if data.find(b"\r\nUpgrade: h2c", 0, end) >= 0:
                data = data.replace(b"\r\nUpgrade: h2c", b"\r\nIgnored: h2c", 1)
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_timer()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        self._stop_timer()
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete and not self.timeout_keep_alive_task:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._header_bytes is None and self.cycle.response_complete:
            self._start_timer()

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.read_timeout, self._timed_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _timed_out(self) -> None:
        if self._header_bytes:
            self._refuse(f"the headers took over {self.read_timeout:g} s (--read-timeout)")
        self.transport.close()

    def _refuse(self, message: str) -> None:
        body = jsontext.dumps({"error": message})
        self.transport.write(
            b"HTTP/1.1 %d Limit Exceeded\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b"
            % (LimitError.http_status, len(body), body)
        )
        self.transport.close()


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = service.settings
        config = uvicorn.Config(
            create_app(service),
            http=type("Connection", (_Connection,), {"read_timeout": settings.read_timeout}),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=int(settings.request_timeout) + 1,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except ssl.SSLError as error:
            raise StartupError(
                f"--tls-cert and --tls-key are not a PEM certificate and its key: {error}"
            ) from None
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def drain(self, delay: float) -> None:
        """Serve for `delay` more seconds, asking each client to reconnect; then finish up."""
        self.config.timeout_lame_duck = max(delay, _SHORTEST_DRAIN)  # type: ignore[assignment]
        self.should_exit = True
