"""Lets a few gRPC messages be read at a time, since their size is known only afterwards.

The others are held back by HTTP/2's flow control. A turn lapses, and the newest waiter goes
first, so that any number of stalled senders delay a healthy one by a single lapse.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_AT_ONCE = 4
_LAPSE = 1.0


class Turns:
    def __init__(self) -> None:
        self._holding: set[asyncio.Future[None]] = set()
        self._waiting: dict[asyncio.Future[None], None] = {}

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        turn, lapse = loop.create_future(), None
        self._waiting[turn] = None
        self._hand_out()
        try:
            await turn
            lapse = loop.call_later(_LAPSE, self._end, turn)
            yield
        finally:
            if lapse:
                lapse.cancel()
            self._end(turn)

    def _end(self, turn: asyncio.Future[None]) -> None:
        self._holding.discard(turn)
        self._waiting.pop(turn, None)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and len(self._holding) < _AT_ONCE:
            turn, _ = self._waiting.popitem()
            if not turn.cancelled():
                self._holding.add(turn)
                turn.set_result(None)
