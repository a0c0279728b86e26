"""Serves a large request in parts, a few at a time, so that it can't crowd out small ones."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from pixrelay.errors import ModelError
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import LARGE_BINARY, offload_if
from pixrelay.tensors import Tensors, element_total, joined

T = TypeVar("T")

WIDTH = max(2, min(cpu_count(), 16))  # parts of one request that can be worked on at once
WINDOW = WIDTH + 1  # one extra, so no core idles while a part is in transit


async def in_parts(
    count: int, size: int, run: Callable[[int, int], Awaitable[T]], window: int = WINDOW
) -> list[T]:
    """`run(start, stop)` for each `size` of `count` rows, `window` at once; results in order."""
    if count <= size:
        return [await run(0, count)]
    starts = range(0, count, size)
    pending = iter(starts)
    results: dict[int, T] = {}

    async def work() -> None:
        for start in pending:
            results[start] = await run(start, min(start + size, count))
            await asyncio.sleep(0)  # parts that never wait would keep the event loop to themselves

    workers = [asyncio.create_task(work()) for _ in starts[:window]]
    try:
        await asyncio.gather(*workers)
    except BaseException:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)  # so that their claims end before the request does
        raise
    return [results[start] for start in starts]


async def join(parts: Sequence[Tensors]) -> Tensors:
    heavy = len(parts) > 1 and sum(map(element_total, parts)) > LARGE_BINARY
    try:
        return await offload_if(heavy, joined, parts)
    except (KeyError, ValueError):
        raise ModelError(
            "the outputs for this request's rows differ in shape; send one row a request"
        ) from None
