"""Threads for the work that every request has.

`run_in_executor` chains two futures under three locks, which takes as long as resizing a photo.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._unstarted = [
            threading.Thread(target=self._work, name=f"{name}_{n}", daemon=True)
            for n in range(count)
        ]

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """A job whose future is cancelled before its turn is skipped."""
        if self._unstarted:
            self._unstarted.pop().start()
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((future, job))
        return future

    def _work(self) -> None:
        while True:
            _do(*self._jobs.get())


def _do(future: asyncio.Future[T], job: Callable[[], T]) -> None:
    if future.cancelled():
        return
    outcome: tuple[Callable[[Any], None], object]
    try:
        outcome = future.set_result, job()
    except Exception as error:
        outcome = future.set_exception, error
    except BaseException as error:  # a panic in Rust is one, and must not end the thread
        outcome = future.set_exception, RuntimeError(repr(error))
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
    del future, outcome  # an error's traceback holds this frame, which must not hold the error


def _settle(future: asyncio.Future[T], setter: Callable[[Any], None], value: object) -> None:
    if not future.cancelled():
        setter(value)
