"""The threads that decode images. Small images have their own, and never wait for large ones."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pixrelay.errors import OverloadedError, PixrelayError
from pixrelay.imaging.preprocess import NeedsMemoryError
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import Job
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.budget import Budget, Claim
from pixrelay.serving.workers import Workers
from pixrelay.settings import MIB

T = TypeVar("T")
Decode = Callable[[float], None]  # takes the bytes that it may use, or raises NeedsMemoryError

_SMALL = 16 * MIB
_SMALL_SHARE = 1 / 16  # the share of a budget that small decodes may use without a claim
_WAITING_SHARE = 3 / 4  # the share of in-flight requests that may wait for a large decode


@dataclass(eq=False)
class _LargeDecode:
    ticket: Ticket
    size: int
    claims: list[Claim]
    granted: asyncio.Future[None]
    is_held: bool  # its pixels stay in memory while tiles or crops are cut from them


class Decoders:
    def __init__(self) -> None:
        self._count = max(2, cpu_count())
        self._for_small = Workers(self._count, "decode")
        self._for_large = Workers(self._count, "decode-large")
        self._waiting: list[_LargeDecode] = []
        self._running: set[_LargeDecode] = set()
        self._held: set[_LargeDecode] = set()

    async def run(self, ticket: Ticket, decodes: Sequence[Decode]) -> None:
        """An image's size is known only from its header, so each is first tried as a small one."""
        small = min(_SMALL, _tightest(ticket.admission).size * _SMALL_SHARE / self._count)
        with Job(partial(_decode_small, decodes, small)) as job:
            # A burst takes at most half of the requests, so the model can work on the other half.
            left = await self._for_small.run(job, burst=(ticket.admission.requests + 1) // 2)
        for decode, size in left:
            await self._run_large(ticket, size, partial(decode, size))

    @asynccontextmanager
    async def holding(self, ticket: Ticket, size: int, decode: Callable[[], T]) -> AsyncIterator[T]:
        """Waits for `size` bytes, decodes, and keeps that memory until the block ends."""
        large = await self._granted(ticket, size, is_held=True)
        with Job(decode) as job:  # it may wait for a thread, and is skipped if its caller leaves
            decoding = (self._for_large if size > _SMALL else self._for_small).run(job)
            try:
                yield await asyncio.shield(decoding)
            finally:
                self._end_after(decoding, large)

    async def _run_large(self, ticket: Ticket, size: int, work: Callable[[], None]) -> None:
        large = await self._granted(ticket, size, is_held=False)
        self._end_after(decoding := self._for_large.run(work), large)
        await asyncio.shield(decoding)

    async def _granted(self, ticket: Ticket, size: int, *, is_held: bool) -> _LargeDecode:
        """Waits for `size` bytes of memory, and for a thread unless the photo is to be held."""
        admission = ticket.admission
        admission.account.check_size(ticket.memory.size + size)
        others = {large.ticket for large in self._waiting}
        if ticket not in others and len(others) >= _WAITING_SHARE * admission.max_requests:
            raise OverloadedError("too many large images wait to be decoded; retry soon")
        claims = [Claim(admission.decoding), Claim(admission.account)]
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append(large := _LargeDecode(ticket, size, claims, granted, is_held))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self._end(large)
            raise
        return large

    def _end_after(self, decoding: asyncio.Future[Any], large: _LargeDecode) -> None:
        """A decode can't be stopped, so its claim outlasts a caller who leaves."""
        decoding.add_done_callback(lambda _: self._end(large))
        decoding.add_done_callback(asyncio.Future.exception)  # or asyncio logs an unread exception

    def _end(self, large: _LargeDecode) -> None:
        for claim in large.claims:
            claim.set(0)
        self._running.discard(large)
        self._held.discard(large)
        self._grant()

    def _grant(self) -> None:
        """Grants in arrival order, with the exceptions of `_may_pass`."""
        is_blocked = False
        for large in self._waiting:
            lacks_thread = len(self._running) == self._count and not large.is_held
            if large.granted.done() or lacks_thread or (is_blocked and not self._may_pass(large)):
                continue
            try:
                for claim in large.claims:
                    claim.grow(large.size)
            except PixrelayError as error:
                large.claims[0].set(0)
                is_blocked = bool(self._running or self._held)
                if not is_blocked:  # no other photo will free any memory
                    large.granted.set_exception(error)
            else:
                (self._held if large.is_held else self._running).add(large)
                large.granted.set_result(None)
        self._waiting = [large for large in self._waiting if not large.granted.done()]

    def _may_pass(self, large: _LargeDecode) -> bool:
        """Whether it may go before one that waits for memory, which it will hardly delay.

        A photo may be held for a minute, and an ordinary decode is over long before that.
        """
        fits_in_reserve = large.size <= _tightest(large.ticket.admission).reserve
        return fits_in_reserve or bool(self._held and not large.is_held)


def _decode_small(decodes: Sequence[Decode], memory: float) -> list[tuple[Decode, int]]:
    """Returns the decodes that need more than `memory`, with the bytes that each needs."""
    left = []
    for decode in decodes:
        try:
            decode(memory)
        except NeedsMemoryError as needed:
            left.append((decode, needed.size))
    return left


def _tightest(admission: Admission) -> Budget:
    account, decoding = admission.account, admission.decoding
    return account if account.size < decoding.size else decoding
