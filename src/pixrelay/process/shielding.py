"""grpc.aio leaks an operation whose awaiter is cancelled, so ours run on to their end."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def shielded(operation: Awaitable[T]) -> Awaitable[T]:
    """As `asyncio.shield`, but a failure that nobody waits for any more is not logged."""
    task = asyncio.ensure_future(operation)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return asyncio.shield(task)
