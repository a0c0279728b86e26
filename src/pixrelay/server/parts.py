"""Serves a large request in parts, a few at a time, so that it can't crowd out small ones."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pixrelay.cpus import cpu_count
from pixrelay.errors import OverloadedError

T = TypeVar("T")

WIDTH = max(2, min(cpu_count(), 16))  # parts of one request that can be worked on at once
WINDOW = WIDTH + 1  # parts in progress: no core waits while one of them is on its way
_PAUSE = 0.05


async def in_parts(count: int, size: int, run: Callable[[int, int], Awaitable[T]]) -> list[T]:
    """`run(start, stop)` for each `size` of `count` rows; the results in order."""
    if count <= size:
        return [await run(0, count)]
    starts = range(0, count, size)
    pending = iter(starts)
    results: dict[int, T] = {}
    running = 0

    async def work() -> None:
        nonlocal running
        for start in pending:
            while start not in results:
                running += 1
                try:
                    results[start] = await run(start, min(start + size, count))
                except OverloadedError:
                    # Once a part is in, the rest wait for room. It may be what fills the queue.
                    if running == 1 and not results:
                        raise
                finally:
                    running -= 1
                # Also after a part that never waited, or it would keep the loop to itself.
                await asyncio.sleep(0 if start in results else _PAUSE)

    workers = [asyncio.create_task(work()) for _ in starts[:WINDOW]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[start] for start in starts]
