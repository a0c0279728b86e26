"""Small requests that lead to much memory, and callers who are slow."""

import io
import struct
import zlib
from contextlib import contextmanager, suppress

import grpc
from PIL import Image

from pixrelay.settings import MIB
from tests.imaging.pictures import png_chunk
from tests.support.calls import INFER, connect, grpc_request, post_head
from tests.support.requests import png

MODELS = (
    *("--model", "maps=tests/support/heavy_models.py:Maps"),
    *("--model", "vast=tests/support/heavy_models.py:Vast"),
    *("--engine", "torch", "--device", "cpu"),
)
DOT = png("red", (1, 1))


def asking_for(mib):
    """The image for which the model `vast` gives so large an output."""
    return png((201, *divmod(mib, 256)), (8, 8))


def flat_webp(side):
    """Under 40 bytes: the pixels of one colour cost no bits, so only the header tells how many."""
    Image.new("RGB", (1, 1), "red").save(file := io.BytesIO(), "WEBP", lossless=True)
    data = bytearray(file.getvalue())
    data[21:25] = struct.pack("<I", (side - 1) | (side - 1) << 14)
    return bytes(data)


def flat_png(side, pixel=b"\xff\0\0\x80"):
    """RGBA, or 16-bit grey for a `pixel` of two bytes. Its pixels are never all in memory."""
    bits, colour_type = {4: (8, 6), 2: (16, 0)}[len(pixel)]
    packer, row = zlib.compressobj(1), b"\0" + pixel * side
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", side, side, bits, colour_type),
        b"IDAT": b"".join([*(packer.compress(row) for _ in range(side)), packer.flush()]),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


@contextmanager
def unread_reply(front, model, images):
    """Gives a gRPC call whose reply nobody takes."""
    no_window = ["grpc.http2.bdp_probe", "grpc.enable_http_proxy"]
    options = [*((name, 0) for name in no_window), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(front.grpc_host, options) as channel:
        yield channel.unary_stream(INFER)(grpc_request(model, images))


@contextmanager
def stalled_upload(front, path, mib):
    """Gives a connection that has sent all of a body but its last kilobyte."""
    with connect(front) as connection:
        with suppress(ConnectionError):
            connection.sendall(post_head(path, mib * MIB) + bytes(mib * MIB - 1024))
        yield connection


@contextmanager
def pipelined(front, mib):
    """Gives a connection that has sent so many requests, and read no reply."""
    request = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
    with connect(front) as connection:
        connection.settimeout(2)
        with suppress(OSError):  # the service stops reading
            connection.sendall(request * (mib * MIB // len(request)))
        yield connection
