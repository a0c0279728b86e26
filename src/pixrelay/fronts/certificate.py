"""The TLS certificate of both ports. When its files change, new connections get the new one."""

import ssl
from pathlib import Path

import grpc

from pixrelay.errors import StartupError
from pixrelay.process.renewed import Renewed
from pixrelay.settings import ServerSettings


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self._files = chain, key
        self._checked: tuple[bytes, bytes] | None = None
        self._context: ssl.SSLContext
        self._pair = Renewed("the TLS certificate", self._read)

    def for_http(self) -> ssl.SSLContext:
        def choose(connection: ssl.SSLObject, *_: object) -> None:
            self._pair()
            connection.context = self._context

        self._context.sni_callback = choose  # also called when the client sends no SNI
        return self._context

    def for_grpc(self) -> grpc.ServerCredentials:
        def current() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([self._pair()])

        return grpc.dynamic_ssl_server_credentials(current(), current)

    def _read(self) -> tuple[bytes, bytes]:
        chain, key = self._files
        try:
            if (pair := (key.read_bytes(), chain.read_bytes())) != self._checked:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(chain, key, password="")  # or OpenSSL would prompt for one
                self._checked, self._context = pair, context
        except OSError as error:
            raise StartupError(
                f"--tls-cert and --tls-key are not a PEM certificate and its key: {error}"
            ) from None
        return pair


def certificate_of(settings: ServerSettings) -> Certificate | None:
    chain, key = settings.tls_cert, settings.tls_key
    return Certificate(chain, key) if chain and key else None
