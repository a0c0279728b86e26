"""Worker threads that hand their results to the event loop in bursts.

Python runs several times slower when its code has left the CPU's caches. So a finished job waits
briefly for unfinished ones, and their requests go on together: through the event loop, across the
hop in one call, and into one batch. A lone job never waits.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from pixrelay.process.threads import is_ordinary

T = TypeVar("T")
_Outcome = tuple[asyncio.Future[Any], Callable[[], None]]  # a future, and the call that resolves it

_BURST_JOBS = 16
_BURST_SECONDS = 0.02  # from the start of its first job, so that a slow job's result never waits


class Workers:
    """For use from one event loop."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._unstarted = [
            threading.Thread(None, self._work, f"{name}_{n}", daemon=True) for n in range(count)
        ]
        self._lock = threading.Lock()  # guards everything below
        self._unfinished = 0
        self._burst: list[_Outcome] = []
        self._most = 1
        self._due = 0.0

    def run(self, job: Callable[[], T], burst: int = 1) -> asyncio.Future[T]:
        """Queues a job. `burst` is the most results that may be handed over together.

        A job whose future is cancelled before its turn is skipped.
        """
        if self._unstarted:
            self._unstarted.pop().start()
        with self._lock:
            self._unfinished += 1
            self._most = min(burst, _BURST_JOBS)
        self._jobs.put((future := asyncio.get_running_loop().create_future(), job))
        return future

    def _work(self) -> None:
        patience = None
        while True:
            with suppress(Empty):
                self._do(*self._jobs.get(timeout=patience))
            patience = self._hand_over()

    def _do(self, future: asyncio.Future[Any], job: Callable[[], Any]) -> None:
        started = monotonic()
        try:
            settle = partial(future.set_result, None if future.cancelled() else job())
        except BaseException as error:
            failure = error if is_ordinary(error) else RuntimeError(repr(error))
            settle = partial(future.set_exception, failure)
        with self._lock:
            due = started + _BURST_SECONDS
            self._due = min(self._due, due) if self._burst else due
            self._burst.append((future, settle))
            self._unfinished -= 1

    def _hand_over(self) -> float | None:
        """Sends the burst to the event loop if it is complete, or returns the time left to wait."""
        with self._lock:
            if not self._burst:
                return None
            left = self._due - monotonic()
            if self._unfinished and len(self._burst) < self._most and left > 0:
                return left
            burst, self._burst = self._burst, []
        with suppress(RuntimeError):  # the loop has closed
            burst[0][0].get_loop().call_soon_threadsafe(_settle, burst)
        return None


def _settle(burst: list[_Outcome]) -> None:
    for future, settle in burst:
        if not future.cancelled():
            settle()
