"""Serves a large request in parts, a few at a time, so that it can't crowd out small ones."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pixrelay.cpus import cpu_count
from pixrelay.errors import OverloadedError

T = TypeVar("T")

WINDOW = max(2, min(cpu_count(), 16))  # parts of one request in progress
_PAUSE = 0.05


async def in_parts(count: int, size: int, run: Callable[[int, int], Awaitable[T]]) -> list[T]:
    """`run(start, stop)` for each `size` of `count` rows; the results in order."""
    if count <= size:
        return [await run(0, count)]
    starts = range(0, count, size)
    pending = iter(starts)
    results: dict[int, T] = {}

    async def work() -> None:
        for start in pending:
            while start not in results:
                try:
                    results[start] = await run(start, min(start + size, count))
                except OverloadedError:
                    # The first part decides for the request. Once it is in, the rest wait.
                    if start == 0 and not results:
                        raise
                    await asyncio.sleep(_PAUSE)

    workers = [asyncio.create_task(work()) for _ in starts[:WINDOW]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[start] for start in starts]
