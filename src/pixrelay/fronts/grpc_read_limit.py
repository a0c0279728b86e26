"""Bounds the gRPC messages being read, since their size is known only afterwards.

Calls that wait for a place are held back by HTTP/2's flow control. A read that is slow moves to one
of the places for slow reads, or is refused if those are full and others wait. The newest waiter
goes first, so that stalled senders delay a healthy one by under a second. Each place but
the first claims the memory of the largest message.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError, PixrelayError, UnavailableError
from pixrelay.serving.account import largest_grpc_request
from pixrelay.serving.budget import Claim
from pixrelay.serving.data_plane import DataPlane

_AT_ONCE = 4
_MOST_SLOW = 4  # beside those
_SLOW_AFTER = 0.9
_MOST_WAITING = 128

_Place = asyncio.Future[None]


class ReadLimit:
    def __init__(self, plane: DataPlane, *, for_queries: bool = False) -> None:
        """Calls `for_queries` have no slot that bounds them, and hold up no shutdown."""
        self._plane = plane
        self._for_queries = for_queries
        self._timeout = plane.settings.read_timeout
        self._largest = largest_grpc_request(plane.settings)
        self._memory = Claim(plane.admission.account)
        self._waiting: dict[_Place, None] = {}
        self._fresh: set[_Place] = set()
        self._slow: set[_Place] = set()

    async def read(self, read: Callable[[], Awaitable[object]]) -> object:
        if self._for_queries and len(self._waiting) >= _MOST_WAITING:
            raise OverloadedError("too many messages wait to be read; retry soon")
        place = asyncio.get_running_loop().create_future()
        self._waiting[place] = None
        try:
            self._hand_out()
            await place
            # grpc.aio leaks a read that is cancelled, so this task runs on when we give up.
            reading, deadline = asyncio.ensure_future(read()), monotonic() + self._timeout
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            while (left := deadline - monotonic()) > 0:
                if (await asyncio.wait([reading], timeout=min(left, _SLOW_AFTER)))[0]:
                    return reading.result()
                if self._for_queries and self._plane.is_closing:
                    raise UnavailableError("the server is stopping")
                self._make_way(place)
            raise LimitError(
                f"the message took over {self._timeout:g} s to arrive (--read-timeout)"
            )
        finally:
            self._waiting.pop(place, None)
            self._fresh.discard(place)
            self._slow.discard(place)
            self._hand_out()

    def _make_way(self, place: _Place) -> None:
        if place in self._fresh and len(self._slow) < _MOST_SLOW:
            self._fresh.remove(place)
            self._slow.add(place)
            self._hand_out()
        if self._waiting and (place in self._fresh or not self._fresh):
            raise OverloadedError("too many messages are arriving slowly; retry soon")

    def _hand_out(self) -> None:
        while self._waiting and len(self._fresh) < _AT_ONCE and self._claim_another():
            place, _ = self._waiting.popitem()
            if not place.cancelled():
                self._fresh.add(place)
                place.set_result(None)
        self._memory.set(self._largest * max(0, len(self._fresh) + len(self._slow) - 1))

    def _claim_another(self) -> bool:
        try:
            self._memory.grow(
                self._largest * (len(self._fresh) + len(self._slow)) - self._memory.size
            )
        except PixrelayError:
            return False
        return True
