"""Keeps long CPU work off the event loop, and short work on it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

from pixrelay.errors import DeadlineError, StartupError, first_line

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Below these sizes, handing work to a thread costs about as much as doing it.
LARGE_TEXT = 256 << 10
LARGE_BINARY = 4 << 20
MANY_NUMBERS = 8192
THREAD_PREFIX = "pixrelay-"  # of threads that may be stuck in someone else's code at exit


class Job(Generic[T]):
    """Work queued for a pool. If its caller leaves, the job drops its data at once."""

    __slots__ = ("_work", "is_abandoned")

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = [work]
        self.is_abandoned = False

    def __call__(self) -> T:
        token = _job.set(self)
        try:
            return self._work.pop()()
        finally:
            _job.reset(token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._work.clear()
        self.is_abandoned = True


_job: ContextVar[Job[Any] | None] = ContextVar("job", default=None)


def stop_if_abandoned() -> None:
    """Long jobs call this periodically, since a thread can't be cancelled from outside."""
    if (job := _job.get()) and job.is_abandoned:
        raise DeadlineError("the caller has gone")


async def offload_if(heavy: bool, work: Callable[[*Ts], T], *args: *Ts) -> T:
    if heavy:
        with Job(partial(work, *args)) as job:
            return await asyncio.get_running_loop().run_in_executor(None, job)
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
        except BaseException as error:
            future.set_exception(error if is_ordinary(error) else StartupError(first_line(error)))

    threading.Thread(target=run, name=f"{THREAD_PREFIX}load", daemon=True).start()
    return await asyncio.wrap_future(future)


def is_ordinary(error: BaseException) -> bool:
    """asyncio can't pass on StopIteration, and no caller expects a panic in Rust."""
    return isinstance(error, Exception) and not isinstance(error, StopIteration)
