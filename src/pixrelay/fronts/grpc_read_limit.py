"""Bounds the gRPC messages being read, since their size is known only afterwards.

Calls that wait for a place are held back by HTTP/2's flow control. A read that takes over a second
moves to one of the places for slow reads, or is refused if those are full and others wait. The
newest waiter goes first, so that stalled senders delay a healthy one by a second at most.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pixrelay.errors import OverloadedError

_AT_ONCE = 4
_MOST_SLOW = 4  # beside those
_SLOW_AFTER = 1.0

_Place = asyncio.Future[None]


class ReadLimit:
    def __init__(self) -> None:
        self._waiting: dict[_Place, None] = {}
        self._fresh: dict[_Place, asyncio.TimerHandle | None] = {}
        self._slow: set[_Place] = set()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        place, eviction = asyncio.get_running_loop().create_future(), asyncio.timeout(None)
        self._waiting[place] = None
        self._hand_out()
        try:
            await place
            async with eviction:
                self._time(place, eviction)
                yield
        except TimeoutError:
            if not eviction.expired():
                raise
            raise OverloadedError("too many messages are arriving slowly; retry soon") from None
        finally:
            if timer := self._fresh.pop(place, None):
                timer.cancel()
            self._slow.discard(place)
            self._waiting.pop(place, None)
            self._hand_out()

    def _time(self, place: _Place, eviction: asyncio.Timeout) -> None:
        self._fresh[place] = place.get_loop().call_later(
            _SLOW_AFTER, self._became_slow, place, eviction
        )

    def _became_slow(self, place: _Place, eviction: asyncio.Timeout) -> None:
        if len(self._slow) < _MOST_SLOW:
            del self._fresh[place]
            self._slow.add(place)
            self._hand_out()
        elif self._waiting:
            eviction.reschedule(0)
        else:
            self._time(place, eviction)

    def _hand_out(self) -> None:
        while self._waiting and len(self._fresh) < _AT_ONCE:
            place, _ = self._waiting.popitem()
            if not place.cancelled():
                self._fresh[place] = None
                place.set_result(None)
