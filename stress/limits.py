"""The default limits, met by many callers at once; and how cost grows with the input."""

import asyncio
import gzip
import io
import struct
import time
import zlib
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
from PIL import Image

from pixrelay.settings import MIB
from stress.load import connection, encoded, predictors, transformer
from tests.support.colours import write_colours
from tests.support.requests import png
from tests.support.services import ROOT, mib, peak_mib, reset_peak

MEMORY_CAP = 2048  # MiB: the chart's limit for a transformer
V1, V2 = "/v1/models/colours:predict", "/v2/models/colours/infer"


def _saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def photo(width, height, **options):
    picture = Image.open(ROOT / "examples/coffee.jpg").resize(
        (width, height), Image.Resampling.NEAREST
    )
    return _saved(picture, "JPEG", quality=90, **options)


def _png_that_claims(side):
    data = bytearray(png("red"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


async def _chunks(count):
    for _ in range(count):
        yield bytes(MIB)


def _cases():
    """What is sent, by which protocol and by how many, and the statuses and seconds allowed."""
    refused, either = {413}, {413, 429}
    large = bytes(65 * MIB)
    yield "a 65 MiB body", "v1", lambda: (V1, large), 16, refused, 10
    yield "a chunked body of 100 MiB", "v1", lambda: (V1, _chunks(100)), 16, either, 10
    bomb = gzip.compress(bytes(512 * MIB), 1), {"content-encoding": "gzip"}
    yield "gzip that inflates to 512 MiB", "v1", lambda: (V1, *bomb), 16, either, 10
    message = encoded("grpc", "colours", [large])
    yield "a 65 MiB gRPC message", "grpc", lambda: message, 32, either, 20
    numbers = b'{"instances":[[' + b"0," * (31 * MIB) + b"0]]}"
    yield "62 MiB of JSON numbers", "v1", lambda: (V1, numbers), 8, {400, 413, 429}, 20
    lists = b'{"instances":[' + b"[]," * (20 * MIB) + b"[]]}"
    yield "60 MiB of empty JSON arrays", "v1", lambda: (V1, lists), 8, either, 20
    yield "JSON a million levels deep", "v1", lambda: (V1, b"[" * MIB + b"]" * MIB), 16, refused, 5
    vast = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[99999999999,3,224,224],"data":[1]}]}'
    yield "a declared shape of 60 petabytes", "v2", lambda: (V2, vast), 16, {400}, 5
    many = encoded("v1", "colours", [png("red")] * 257)
    yield "257 images", "v1", lambda: many, 16, refused, 5
    most = encoded("v1", "colours", [png("red")] * 256)
    yield "256 images", "v1", lambda: most, 16, {200, 429}, 30
    yield (
        "a PNG that claims 10 gigapixels",
        "v1",
        lambda: (V1, _png_that_claims(100_000)),
        16,
        refused,
        5,
    )
    phone = photo(16320, 12240)
    yield "a 200-megapixel JPEG", "v1", lambda: (V1, phone), 4, {200}, 20
    progressive = photo(16320, 12240, progressive=True)
    yield "a progressive 200-megapixel JPEG", "v1", lambda: (V1, progressive), 4, {200}, 30
    flat = _saved(Image.new("RGB", (16000, 16000)), "PNG", compress_level=1)
    yield "a 256-megapixel PNG", "v1", lambda: (V1, flat), 4, {200}, 30


async def _once(front, protocol, request):
    async with connection(front, protocol) as post:
        return (await post(*request)).status


async def limits(report, folder, length):
    model = write_colours(folder / "colours", size=224)
    with predictors(("--model", model)) as pods, transformer(pods, "grpc-v2") as front:
        for what, protocol, request, callers, allowed, most_seconds in _cases():
            reset_peak(front)
            started = time.monotonic()
            calls = (_once(front, protocol, request()) for _ in range(callers))
            statuses = dict(Counter(await asyncio.gather(*calls)))
            seconds, memory = time.monotonic() - started, peak_mib(front)
            report.check(
                f"{callers} x {what}",
                f"{statuses} in {seconds:.1f} s, peak {memory:.0f} MiB",
                f"{sorted(allowed)}, {most_seconds} s, {MEMORY_CAP} MiB",
                {429} != statuses.keys() <= allowed
                and seconds < most_seconds
                and memory < MEMORY_CAP,
            )
        status = await _once(front, "v1", (V1, png("red")))
        report.check("afterwards", f"{status}, at {mib(front):.0f} MiB", 200, status == 200)


async def scaling(report, folder, length):
    usual, large = photo(1280, 960), photo(4048, 3036)
    pairs = {
        "1.2 to 12 megapixels": ([usual], [large]),
        "8 to 80 images": ([usual] * 8, [usual] * 80),
    }
    model = write_colours(folder / "colours", size=224)
    with predictors(("--model", model)) as pods:
        for what, pair in pairs.items():
            (seconds, memory), (more_seconds, more_memory) = await _costs(pods, pair)
            times, growth = more_seconds / seconds, more_memory / memory
            figure = f"{seconds * 1000:.0f} to {more_seconds * 1000:.0f} ms, {times:.1f} times"
            report.check(f"{what}: time", figure, "10 times at most", times <= 10)
            figure = f"{memory:.0f} to {more_memory:.0f} MiB over idle, {growth:.1f} times"
            report.check(f"{what}: memory", figure, "10 times at most", growth <= 10)


async def _costs(pods, pair):
    """For each request, its median time and what it adds to the peak of a new transformer.

    They alternate, so that a machine whose speed drifts slows both alike.
    """
    async with AsyncExitStack() as stack:
        fronts = [stack.enter_context(transformer(pods, "grpc-v2")) for _ in pair]
        posts = [await stack.enter_async_context(connection(front, "v1")) for front in fronts]
        requests = [encoded("v1", "colours", images) for images in pair]
        idle = list(map(mib, fronts))
        times = [
            [await _timed(*one) for one in zip(posts, requests, strict=True)] for _ in range(25)
        ]
        growth = np.subtract(list(map(peak_mib, fronts)), idle)
    return zip(np.median(times, axis=0), growth, strict=True)


async def _timed(post, request):
    started = time.monotonic()
    assert (await post(*request)).status == 200
    return time.monotonic() - started
