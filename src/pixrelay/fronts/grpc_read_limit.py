"""Limits how many gRPC messages are read at once, since their size is known only afterwards.

Calls that wait for a slot are held back by HTTP/2's flow control. A slow read moves to a separate
set of slots, or is refused if those are full and others are waiting. Slots go to the newest waiter,
so that stalled senders delay a healthy one by under a second. Each slot after the first claims
enough memory for the largest message.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError, PixrelayError, UnavailableError
from pixrelay.serving.account import largest_grpc_request
from pixrelay.serving.budget import Claim
from pixrelay.serving.data_plane import DataPlane

_MAX_FAST = 4
_MAX_SLOW = 4
_SLOW_AFTER = 0.9
_MAX_WAITING = 128

_Slot = asyncio.Future[None]


class ReadLimit:
    def __init__(self, plane: DataPlane, *, for_queries: bool = False) -> None:
        """Queries skip admission control, so they are bounded here, and refused at shutdown."""
        self._plane = plane
        self._for_queries = for_queries
        self._timeout = plane.settings.read_timeout
        self._largest = largest_grpc_request(plane.settings)
        self._memory = Claim(plane.admission.account)
        self._waiting: dict[_Slot, None] = {}
        self._fast: set[_Slot] = set()
        self._slow: set[_Slot] = set()

    async def read(self, read: Callable[[], Awaitable[object]]) -> object:
        if self._for_queries and len(self._waiting) >= _MAX_WAITING:
            raise OverloadedError("too many messages wait to be read; retry soon")
        slot = asyncio.get_running_loop().create_future()
        self._waiting[slot] = None
        try:
            self._grant_slots()
            await slot
            # grpc.aio leaks a read that is cancelled, so this task runs on when we give up.
            reading, deadline = asyncio.ensure_future(read()), monotonic() + self._timeout
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            while (left := deadline - monotonic()) > 0:
                if (await asyncio.wait([reading], timeout=min(left, _SLOW_AFTER)))[0]:
                    return reading.result()
                if self._for_queries and self._plane.is_closing:
                    raise UnavailableError("the server is stopping")
                self._mark_slow(slot)
            raise LimitError(
                f"the message took over {self._timeout:g} s to arrive (--read-timeout)"
            )
        finally:
            self._waiting.pop(slot, None)
            self._fast.discard(slot)
            self._slow.discard(slot)
            self._grant_slots()

    def _mark_slow(self, slot: _Slot) -> None:
        if slot in self._fast and len(self._slow) < _MAX_SLOW:
            self._fast.remove(slot)
            self._slow.add(slot)
            self._grant_slots()
        if self._waiting and (slot in self._fast or not self._fast):
            raise OverloadedError("too many messages are arriving slowly; retry soon")

    def _grant_slots(self) -> None:
        while self._waiting and len(self._fast) < _MAX_FAST and self._claim_another():
            slot, _ = self._waiting.popitem()
            if not slot.cancelled():
                self._fast.add(slot)
                slot.set_result(None)
        self._memory.set(self._largest * max(0, len(self._fast) + len(self._slow) - 1))

    def _claim_another(self) -> bool:
        try:
            self._memory.grow(
                self._largest * (len(self._fast) + len(self._slow)) - self._memory.size
            )
        except PixrelayError:
            return False
        return True
