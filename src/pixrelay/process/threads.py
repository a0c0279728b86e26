"""Keeps long CPU work off the event loop, and short work on it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

from pixrelay.errors import StartupError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Below these sizes, handing work to a thread costs about as much as doing it.
LARGE_TEXT = 256 << 10
LARGE_BINARY = 4 << 20
MANY_NUMBERS = 8192
THREAD_PREFIX = "pixrelay-"  # of threads that may be stuck in someone else's code at exit


async def offload_if(heavy: bool, work: Callable[[*Ts], T], *args: *Ts) -> T:
    if heavy:
        return await asyncio.get_running_loop().run_in_executor(None, work, *args)
    return work(*args)


async def in_daemon_thread(work: Callable[[*Ts], T], *args: *Ts) -> T:
    """Unlike an executor's thread, this one does not hold up a service that is told to stop."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except SystemExit as error:
            future.set_exception(StartupError(f"code that was loading called exit({error.code!r})"))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"{THREAD_PREFIX}load", daemon=True).start()
    return await asyncio.wrap_future(future)
