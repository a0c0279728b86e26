"""What one model's flood, and one huge image, cost the other callers."""

import asyncio
import time

from stress.load import connection, loading, own_rows, predictors, transformer
from stress.overload import FLOOD, QUICK, SLOW
from tests.support.heavy import flat_png
from tests.support.services import HOPS


async def fairness(report, folder, length):
    with predictors((*SLOW, *QUICK)) as pods:
        await _beside_a_flood(report, "predictor", pods[0], length)
        for hop in HOPS:
            with transformer(pods, hop) as front:
                await _beside_a_flood(report, hop, front, length)
        with transformer(pods, "grpc-v2") as front:
            await _beside_a_huge_image(report, front)


async def _beside_a_flood(report, name, front, length):
    async with loading(front, FLOOD, own_rows("slow")) as flood:
        await asyncio.sleep(3)
        async with loading(front, 6, own_rows("quick"), pause=0.05) as quick:
            await asyncio.sleep(10 * length)
    slowest = max(at - sent for sent, at, _ in quick.outcomes)
    report.check(
        f"{name}: a quick model beside a full one",
        f"{quick.statuses()}, the slowest in {slowest:.2f} s; the full one {flood.statuses()}",
        "200 only; 200 and 429",
        quick.statuses().keys() == {200} and flood.statuses().keys() == {200, 429},
    )


async def _beside_a_huge_image(report, front):
    request = "/v1/models/quick:predict", flat_png(10_000)
    async with connection(front, "v1") as post:
        await post(*request)
        started = time.monotonic()
        statuses = [(await post(*request)).status]
        decode = time.monotonic() - started
        async with loading(front, 3, own_rows("quick"), pause=0.01) as small:
            statuses += [(await post(*request)).status for _ in range(3)]
    slowest = max(at - sent for sent, at, _ in small.outcomes)
    report.check(
        "small photos beside a 100-megapixel RGBA PNG",
        f"the slowest of {len(small.outcomes)} in {slowest:.2f} s, "
        f"{slowest / decode:.0%} of its {decode:.1f} s",
        "under 25%",
        {*statuses, *small.statuses()} == {200} and slowest < decode / 4,
    )
