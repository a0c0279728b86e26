"""Keeps a run below a server's capacity, so that its other callers still get through."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from pixrelay.errors import OverloadedError

T = TypeVar("T")

_GROW_AFTER = 5.0  # seconds without a refusal


class Throttle:
    """A semaphore that shrinks to half of the in-flight requests at each 429, and regrows slowly.

    Pausing only the refused request would not do: the others would keep the server's queue full.
    """

    def __init__(self, most: int) -> None:
        self._most = self._limit = self._permits = most
        self._free = asyncio.Semaphore(most)
        self._in_flight = 0
        self._changed = monotonic()

    async def __aenter__(self) -> None:
        await self._free.acquire()

    async def __aexit__(self, *_: object) -> None:
        if monotonic() - self._changed > _GROW_AFTER:
            self._set_limit(min(self._most, self._limit + 1 + self._limit // 8))
        self._permits -= 1
        while self._permits < self._limit:
            self._permits += 1
            self._free.release()

    async def watching(self, send: Callable[[], Awaitable[T]]) -> T:
        self._in_flight += 1
        try:
            return await send()
        except OverloadedError:
            self._set_limit(max(1, min(self._limit, self._in_flight // 2)))
            raise
        finally:
            self._in_flight -= 1

    def _set_limit(self, limit: int) -> None:
        self._limit, self._changed = limit, monotonic()
