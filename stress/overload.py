"""256 connections against a slow model."""

import asyncio
import statistics
import time

from pixrelay.cpus import cpu_count
from stress.load import loading, own_rows, predictors, transformer
from stress.report import peak_mib
from tests.support.services import HOPS

SLOW = ("--model", "stress/slow.py:Slow", "--engine", "torch", "--device", "cpu")


async def overload(report, folder, length):
    with predictors(SLOW) as pods:
        for hop in HOPS:
            with transformer(pods, hop) as front:
                calm = [await _measure(front, n * cpu_count(), 5 * length) for n in (2, 8)]
                peak = max(goodput for goodput, _ in calm)
                goodput, load = await _measure(front, 256, 15 * length, settle=4)
                memory, statuses = peak_mib(front), load.statuses()
            report.check(f"{hop}: statuses", statuses, "200 and 429", statuses.keys() == {200, 429})
            figure = f"{goodput:.1f} of {peak:.1f} a second, {goodput / peak:.0%}"
            report.check(f"{hop}: goodput", figure, "90% or more", goodput >= 0.9 * peak)
            report.check(f"{hop}: transformer", f"{memory:.0f} MiB", "under 500", memory < 500)
            answers = [at - sent for sent, at, status in load.outcomes if status == 200]
            print(f"       {hop}: median answer in {statistics.median(answers):.1f} s")


async def _measure(front, callers, seconds, settle=1):
    async with loading(front, callers, own_rows("slow")) as load:
        await asyncio.sleep(settle)
        start = time.monotonic()
        await asyncio.sleep(seconds)
        end = time.monotonic()
    return load.goodput(start, end), load
