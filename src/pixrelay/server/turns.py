"""Bounds the gRPC messages being read, since their size is known only afterwards.

Calls that wait for a turn are held back by HTTP/2's flow control. A slow one must make way, and
the newest waiter goes first, so that stalled senders delay a healthy one by a single lapse.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pixrelay.errors import OverloadedError

_AT_ONCE = 4
_MOST_SLOW = 4  # beside those
_LAPSE = 1.0

_Turn = asyncio.Future[None]


class Turns:
    def __init__(self) -> None:
        self._waiting: dict[_Turn, None] = {}
        self._fresh: dict[_Turn, asyncio.TimerHandle | None] = {}
        self._slow: set[_Turn] = set()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        turn, eviction = asyncio.get_running_loop().create_future(), asyncio.timeout(None)
        self._waiting[turn] = None
        self._hand_out()
        try:
            await turn
            async with eviction:
                self._time(turn, eviction)
                yield
        except TimeoutError:
            if not eviction.expired():
                raise
            raise OverloadedError("too many messages are arriving slowly; retry soon") from None
        finally:
            if timer := self._fresh.pop(turn, None):
                timer.cancel()
            self._slow.discard(turn)
            self._waiting.pop(turn, None)
            self._hand_out()

    def _time(self, turn: _Turn, eviction: asyncio.Timeout) -> None:
        self._fresh[turn] = turn.get_loop().call_later(_LAPSE, self._lapse, turn, eviction)

    def _lapse(self, turn: _Turn, eviction: asyncio.Timeout) -> None:
        if len(self._slow) < _MOST_SLOW:
            del self._fresh[turn]
            self._slow.add(turn)
            self._hand_out()
        elif self._waiting:
            eviction.reschedule(0)
        else:
            self._time(turn, eviction)

    def _hand_out(self) -> None:
        while self._waiting and len(self._fresh) < _AT_ONCE:
            turn, _ = self._waiting.popitem()
            if not turn.cancelled():
                self._fresh[turn] = None
                turn.set_result(None)
