"""A long run of good, bad and abandoned requests, over every protocol and hop."""

import asyncio
import io
import random
from collections import Counter
from contextlib import ExitStack

from PIL import Image

from stress.load import connection, encoded, predictors, transformer
from tests.support.calls import PROTOCOLS, metric, post_head
from tests.support.colours import write_colours
from tests.support.services import HOPS, mib

REQUESTS = 200_000
WARM_UP = 0.1  # of as many again, before the first weighing
CALLERS = 9  # for each transformer
MIX = {"good": 70, "broken image": 8, "garbage": 6, "unknown model": 6, "late": 5, "abandoned": 5}
EXPECTED = {
    "good": {200},
    "broken image": {400},
    "garbage": {400},
    "unknown model": {404},
    "late": {200, 504},
    "abandoned": {"gone"},
}


def _picture(colour, kind):
    file = io.BytesIO()
    Image.new("RGB", (64, 48), colour).save(file, kind)
    return file.getvalue()


async def _abandon(front, protocol, post, request, dice):
    path, body = request
    if protocol == "grpc":
        call = asyncio.create_task(post(path, body))
        await asyncio.sleep(dice.uniform(0, 0.02))
        call.cancel()
        return
    _, writer = await asyncio.open_connection("127.0.0.1", front.http_port)
    writer.write(post_head(path, len(body)) + dice.choice([body, body[: len(body) // 2]]))
    await asyncio.sleep(dice.uniform(0, 0.02))
    dice.choice([writer.close, writer.transport.abort])()


async def _call(front, index, count, outcomes):
    protocol, dice = PROTOCOLS[index % 3], random.Random(index + count)
    colour = [dice.randrange(100), 200, dice.randrange(100)]
    images = [_picture(tuple(colour), kind) for kind in ("PNG", "JPEG", "WEBP")]
    good = [encoded(protocol, "colours", batch) for batch in (*zip(images), images)]
    broken = [encoded(protocol, "colours", [image[: len(image) // 2]]) for image in images]

    def is_right(row):
        if protocol == "v1":
            return row[0]["label"] == "green"
        return max(abs(got - sent) for got, sent in zip(row, colour, strict=True)) < 5

    async with connection(front, protocol) as post:
        for kind in dice.choices(list(MIX), MIX.values(), k=count):
            path, body = request = dice.choice(good)
            match kind:
                case "abandoned":
                    await _abandon(front, protocol, post, request, dice)
                    outcomes[kind, "gone"] += 1
                    continue
                case "broken image":
                    request = dice.choice(broken)
                case "garbage":
                    request = path, b"\xff" + dice.randbytes(200)
                case "unknown model":
                    request = encoded(protocol, f"m{dice.getrandbits(40)}", images[:1])
                case "late":
                    seconds = dice.uniform(0.001, 0.02)
                    header = {"x-request-timeout": str(seconds)}
                    request = path, body, seconds if protocol == "grpc" else header
            reply = await post(*request)
            is_wrong = reply.status == 200 and not all(map(is_right, reply.rows))
            outcomes[kind, "wrong" if is_wrong else reply.status] += 1


async def soak(report, folder, length):
    total, outcomes = REQUESTS * length, Counter()
    with predictors(("--model", write_colours(folder / "colours"))) as pods, ExitStack() as stack:
        fronts = {f"transformer by {h}": stack.enter_context(transformer(pods, h)) for h in HOPS}
        services = {**fronts, "predictor": pods[0]}

        async def weigh_after(requests):
            each = -int(-requests // (CALLERS * len(fronts)))
            callers = [(front, index) for front in fronts.values() for index in range(CALLERS)]
            await asyncio.gather(*(_call(*caller, each, outcomes) for caller in callers))
            await asyncio.sleep(1)
            return {name: mib(service) for name, service in services.items()}

        warm = await weigh_after(total * WARM_UP)
        sent = outcomes.total()
        half, end = await weigh_after(total / 2), await weigh_after(total / 2)
        left = sum(metric(service, "requests_in_progress") for service in services.values())
        traces = sum(service.log.count("Traceback") for service in services.values())
    odd = {key: count for key, count in outcomes.items() if key[1] not in EXPECTED[key[0]]}
    what = f"{outcomes.total() - sent:,} requests after {sent:,} to warm up"
    report.check(what, f"unexpected outcomes: {odd or 'none'}", "none", not odd)
    figure = f"{left:.0f} requests in progress, {traces} tracebacks"
    report.check("left behind", figure, "none", not left and not traces)
    for name, start in warm.items():
        growth = end[name] / start - 1
        figure = f"{start:.1f}, {half[name]:.1f}, {end[name]:.1f} MiB, {growth:+.1%}"
        report.check(name, figure, "under 2%", growth < 0.02)
