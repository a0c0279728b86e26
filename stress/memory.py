"""Every kind of request that leads to much memory, at once, in a container's limit."""

import asyncio
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from pixrelay.settings import MIB
from stress.container import container
from stress.limits import photo
from stress.load import connection, encoded, loading, own_rows, predictors, transformer
from stress.overload import QUICK
from tests.support import heavy
from tests.support.calls import INFER, channel_to, grpc_refusal
from tests.support.services import peak_mib

SECONDS = 300
LEAST_ANSWERED = {2048: 0.95, 512: 0}  # of the ordinary requests, by the limit in MiB
PROMPT = 2.0  # seconds, for a 429
V1 = "/v1/models/quick:predict"


async def _post(protocol, request, front):
    async with connection(front, protocol) as post:
        return [(await post(*request)).status]


def _large_probes(front):
    message = bytes(60 * MIB)
    paths = [INFER.replace("ModelInfer", method) for method in ("ServerLive", "ModelReady")]
    with channel_to(front) as channel:
        calls = [channel.unary_unary(path).future(message, 60) for path in paths * 16]
        return [grpc_refusal(call).status if call.exception() else 200 for call in calls]


def _trickle(front):
    with heavy.stalled_upload(front, V1, 63) as upload, suppress(ConnectionError):
        for _ in range(20):
            time.sleep(1)
            upload.sendall(b"\0")
    return ["gone"]


def _never_read(front):
    with heavy.unread_reply(front, "maps", [heavy.DOT] * 50):
        time.sleep(20)
    return ["gone"]


def _pipeline(front):
    with heavy.pipelined(front, 5):
        time.sleep(5)
    return ["gone"]


def _nuisances():
    """What each sends, how many of them there are, and their pause in seconds."""

    def by(protocol, model, images, *more):
        return partial(_post, protocol, (*encoded(protocol, model, images), *more))

    def raw(body, *more):
        return partial(_post, "v1", (V1, body, *more))

    def blocking(send):
        return partial(asyncio.to_thread, send)

    large, hurry = photo(4048, 3036).ljust(10 * MIB, b"\0"), {"x-request-timeout": "1"}
    return {
        "a WebP of 144 megapixels": (raw(heavy.flat_webp(12_000)), 1, 1),
        "a WebP of 36 megapixels": (raw(heavy.flat_webp(6_000)), 1, 1),
        "an RGBA PNG of 256 megapixels": (raw(heavy.flat_png(16_000)), 1, 1),
        "a 16-bit PNG of 256 megapixels": (raw(heavy.flat_png(16_000, b"\x80\0")), 1, 1),
        "an RGBA PNG of 100 megapixels": (raw(heavy.flat_png(10_000)), 1, 1),
        "an RGBA PNG of 9 megapixels": (raw(heavy.flat_png(3_000)), 1, 1),
        "256 maps": (by("v2", "maps", [heavy.DOT] * 256), 1, 1),
        "4 maps, as JSON": (by("v2", "maps", [heavy.DOT] * 4), 1, 5),
        "10 MiB photos with a deadline of 1 s": (raw(large, hurry), 4, 1),
        "a predictor's reply of 1,200 MiB": (by("grpc", "vast", [heavy.asking_for(1200)]), 1, 20),
        "32 probes of 60 MiB": (blocking(_large_probes), 1, 10),
        "uploads that trickle": (blocking(_trickle), 3, 0),
        "an unread reply of 201 MiB": (blocking(_never_read), 1, 0),
        "5 MiB of pipelined requests": (blocking(_pipeline), 1, 0),
    }


async def _load(front, nuisances, seconds):
    heard, end = defaultdict(Counter), time.monotonic() + seconds

    async def repeat(what, send, pause):
        while time.monotonic() < end:
            heard[what].update(await send(front))
            await asyncio.sleep(pause)

    ordinary = loading(front, 6, own_rows("quick"), pause=0.1)
    async with ordinary as load, asyncio.TaskGroup() as group:
        for what, (send, count, pause) in nuisances.items():
            for _ in range(count):
                group.create_task(repeat(what, send, pause))
    return load, heard


async def _phone_photos(report, front):
    kinds = [photo(16320, 12240, progressive=kind) for kind in (False, True)]
    heard = await asyncio.gather(*(_post("v1", (V1, image), front) for image in kinds * 2))
    what = "four 200-megapixel JPEGs at once, two of them progressive"
    report.check(what, heard, "200 only", heard == [[200]] * 4)


async def memory(report, folder, length):
    nuisances = _nuisances()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))
    with predictors((*heavy.MODELS, *QUICK)) as pods:
        for limit, least in LEAST_ANSWERED.items():
            with container(limit * MIB) as inside, transformer(pods, "grpc-v2", **inside) as front:
                if least:
                    await _phone_photos(report, front)
                load, heard = await _load(front, nuisances, SECONDS * length)
                is_alive = front.process.poll() is None
                peak, traces = is_alive and peak_mib(front), front.log.count("Traceback")
            figure = f"peak {peak:.0f} MiB, {traces} tracebacks" if is_alive else "killed"
            holds = is_alive and peak < limit and not traces
            report.check(f"{limit} MiB: transformer", figure, "under its limit, none", holds)
            statuses = load.statuses()
            answered = statuses.get(200, 0) / len(load.outcomes)
            slowest = max((at - sent for sent, at, s in load.outcomes if s == 429), default=0)
            report.check(
                f"{limit} MiB: ordinary callers",
                f"{statuses}, {answered:.1%} answered, the slowest 429 in {slowest:.1f} s",
                f"200 or 429, {least:.0%}, {PROMPT} s",
                statuses.keys() <= {200, 429} and answered >= least and slowest < PROMPT,
            )
            for what, told in heard.items():
                holds = told.keys() <= {200, 413, 429, 504, "gone"}
                report.check(f"  {what}", dict(told), "a true status", holds)
