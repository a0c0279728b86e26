"""Callers on connections of their own, who check every answer."""

import asyncio
import io
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import aiohttp
import grpc
import numpy as np
from PIL import Image

from tests.support.calls import (
    INFER,
    PROTOCOLS,
    Reply,
    grpc_refusal,
    grpc_request,
    grpc_rows,
    metric,
    rest_reply,
    rest_request,
)
from tests.support.services import running, transformer_for, wait_until

_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def signed(colour):
    """A 100 KB PNG of noise, whose top left corner has this colour."""
    pixels = np.random.default_rng(0).integers(0, 256, (180, 180, 3), np.uint8)
    pixels[:8, :8] = colour
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def encoded(protocol, model, images):
    if protocol == "grpc":
        return INFER, grpc_request(model, images)
    return rest_request(protocol, model, images)


@asynccontextmanager
async def connection(front, protocol):
    """Gives `post(path, body)`. A connection that fails is a status of its own."""

    async def by_grpc(path, body, timeout=90):
        try:
            return Reply(200, {}, grpc_rows(await channel.unary_unary(path)(body, timeout=timeout)))
        except grpc.RpcError as error:
            return grpc_refusal(error)

    async def by_http(path, body, headers=None):
        try:
            async with session.post(path, data=body, headers=headers) as response:
                return rest_reply(response.status, {}, await response.read())
        except aiohttp.ClientError as error:
            return Reply(type(error).__name__, {})

    if protocol == "grpc":
        async with grpc.aio.insecure_channel(front.grpc_host, _OWN_CONNECTION) as channel:
            yield by_grpc
    else:
        async with aiohttp.ClientSession(front.url) as session:
            yield by_http


class Load:
    def __init__(self):
        self.outcomes = []  # sent, answered, status; the status of a wrong answer is "wrong"
        self.errors = Counter()
        self.done = False

    def statuses(self):
        return dict(Counter(status for *_, status in self.outcomes))

    def goodput(self, start, end):
        """The slope of answers over time: they come a batch at once, which a count would feel."""
        times = [at for _, at, status in self.outcomes if status == 200 and start <= at < end]
        return np.polyfit(np.subtract(times, start), range(len(times)), 1)[0] if times else np.nan

    async def call(self, front, protocol, request, is_right, *, until_refused, pause):
        async with connection(front, protocol) as post:
            while not self.done:
                sent = time.monotonic()
                reply = await post(*request)
                status = "wrong" if reply.status == 200 and not is_right(reply) else reply.status
                self.outcomes.append((sent, time.monotonic(), status))
                self.errors.update([reply.error] if reply.error else [])
                if until_refused and status != 200:
                    return
                if pause:
                    await asyncio.sleep(pause)


def own_rows(model):
    """Work for `loading`: each caller has a colour that no other has."""

    def work(index):
        colour, protocol = [index % 256, index // 256, 77], PROTOCOLS[index % 3]
        return protocol, encoded(protocol, model, [signed(colour)]), lambda r: r.rows == [colour]

    return work


@asynccontextmanager
async def loading(front, callers, work, *, until_refused=False, pause=0):
    """Callers who send again the moment that they hear, or after `pause`, even after a 429."""
    load, jobs = Load(), list(map(work, range(callers)))
    async with asyncio.TaskGroup() as group:
        for job in jobs:
            group.create_task(load.call(front, *job, until_refused=until_refused, pause=pause))
        yield load
        load.done = True


@contextmanager
def predictors(*argument_lists):
    with ExitStack() as stack:
        pods = [
            stack.enter_context(running("predictor", *arguments, wait_for=None))
            for arguments in argument_lists
        ]
        for pod in pods:
            pod.wait_for("/v2/health/ready")
        yield pods


@contextmanager
def transformer(pods, hop, *flags, ready=None, **options):
    hosts = {kind: ",".join(getattr(pod, kind) for pod in pods) for kind in ("host", "grpc_host")}
    with transformer_for(SimpleNamespace(**hosts), hop, "--workers", 1, *flags, **options) as front:
        wait_until(lambda: metric(front, "predictors_ready") == (ready or len(pods)), "every pod")
        yield front
