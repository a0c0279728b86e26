"""Listening sockets."""

import errno
import socket
from typing import Literal

from pixrelay.errors import StartupError
from pixrelay.settings import ServerSettings


def listen(
    settings: ServerSettings, setting: Literal["http_port", "grpc_port"], *, shared: bool = False
) -> socket.socket:
    host, port = settings.host, getattr(settings, setting)
    ipv6 = ":" in host
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=host == "::",
            reuse_port=shared,
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        flag = setting.replace("_", "-") if is_port else "host"
        raise StartupError(
            f"can't listen on {address(host, port)}: {reason}; choose another --{flag}"
        ) from None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def free_ports(count: int) -> list[int]:
    return [_reserved_port() for _ in range(count)]


def _reserved_port() -> int:
    """A port left in TIME_WAIT, so for a minute the kernel won't hand it out as a free port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        port: int = server.getsockname()[1]
        return port
