"""256 connections against a slow model."""

import asyncio
import statistics
import time
from collections import defaultdict

from pixrelay.process.cpus import cpu_count
from stress.load import Load, loading, own_rows, predictors, transformer
from tests.support.services import HOPS, peak_mib

SLOW = ("--model", "stress/slow.py:Slow", "--engine", "torch", "--device", "cpu")
QUICK = ("--model", "quick=stress/slow.py:Quick")
CALM, FLOOD = (2 * cpu_count(), 8 * cpu_count()), 256


async def overload(report, folder, length):
    with predictors(SLOW) as pods:
        for hop in HOPS:
            with transformer(pods, hop) as front:
                # In turns, so that a machine whose speed drifts slows calm and flood alike.
                rates, load = defaultdict(list), Load()
                for callers in (*CALM, FLOOD) * 3:
                    settle, seconds = (4, 10) if callers == FLOOD else (1, 3)
                    rate, outcomes = await _measure(front, callers, settle, seconds * length)
                    rates[callers].append(rate)
                    if callers == FLOOD:
                        load.outcomes += outcomes
                memory, statuses = peak_mib(front), load.statuses()
            peak = max(statistics.fmean(rates[callers]) for callers in CALM)
            goodput = statistics.fmean(rates[FLOOD])
            report.check(f"{hop}: statuses", statuses, "200 and 429", statuses.keys() == {200, 429})
            figure = f"{goodput:.1f} of {peak:.1f} a second, {goodput / peak:.0%}"
            report.check(f"{hop}: goodput", figure, "90% or more", goodput >= 0.9 * peak)
            report.check(f"{hop}: transformer", f"{memory:.0f} MiB", "under 500", memory < 500)
            answers = [at - sent for sent, at, status in load.outcomes if status == 200]
            print(f"       {hop}: median answer in {statistics.median(answers):.1f} s")


async def _measure(front, callers, settle, seconds):
    async with loading(front, callers, own_rows("slow")) as load:
        await asyncio.sleep(settle)
        start = time.monotonic()
        await asyncio.sleep(seconds)
        end = time.monotonic()
    return load.goodput(start, end), load.outcomes
