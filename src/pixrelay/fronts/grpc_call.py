"""Helpers that all the gRPC methods share."""

import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from pixrelay.errors import PixrelayError

Context = grpc.aio.ServicerContext[Any, Any]

_LONGEST_DETAILS = 800  # they travel percent-encoded, in metadata that clients cap at 8 KiB


def headers_of(context: Context) -> dict[str, str]:
    return {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}


def details_of(error: PixrelayError) -> str:
    return str(error)[:_LONGEST_DETAILS]


async def refuse(context: Context, error: PixrelayError, *metadata: tuple[str, str]) -> NoReturn:
    metadata += (*error.reply_headers().items(),)
    await context.abort(grpc.StatusCode[error.grpc_code], details_of(error), metadata)


def drop_connection(peer: str, own_port: int) -> None:
    """grpc.aio has no way to end a call whose reply is being sent, so its socket is shut."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    wanted = own_port, host.strip("[]"), int(port)
    for descriptor in (int(file.name) for file in Path("/dev/fd").iterdir()):
        with suppress(OSError):  # it is closed by now, or is not connected
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    if _ends(copy) == wanted:
                        copy.shutdown(socket.SHUT_RDWR)


def _ends(connection: socket.socket) -> tuple[int, str, int] | None:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port, *_ = connection.getpeername()
    return connection.getsockname()[1], host.removeprefix("::ffff:"), port
