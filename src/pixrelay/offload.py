"""Keeps long CPU work off the event loop, and short work on it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Below these sizes, handing work to a thread costs about as much as doing it.
LARGE_TEXT = 256 << 10
LARGE_BINARY = 4 << 20
MANY_NUMBERS = 8192


async def offload_if(heavy: bool, work: Callable[[*Ts], T], *args: *Ts) -> T:
    if heavy:
        return await asyncio.get_running_loop().run_in_executor(None, work, *args)
    return work(*args)
