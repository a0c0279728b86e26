"""The threads that decode images. Small images have their own, and never wait for large ones."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pixrelay.errors import OverloadedError, PixrelayError
from pixrelay.imaging.preprocess import NeedsMemoryError
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import Job
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.budget import Budget, Claim
from pixrelay.serving.workers import Workers
from pixrelay.settings import MIB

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


class Decoders:
    def __init__(self) -> None:
        self._count = max(2, cpu_count())
        self._for_small = Workers(self._count, "decode")
        self._for_large = Workers(self._count, "decode-large")
        self._waiting: list[_LargeDecode] = []
        self._running: set[_LargeDecode] = set()

    async def run(self, ticket: Ticket, decodes: Sequence[Decode]) -> None:
        """An image's size is known only from its header, so each is first tried as a small one."""
        small = min(_SMALL, _tightest(ticket.admission).size * _SMALL_SHARE / self._count)
        with Job(partial(_decode_small, decodes, small)) as job:
            # A burst takes at most half of the requests, so the model can work on the other half.
            left = await self._for_small.run(job, burst=(ticket.admission.requests + 1) // 2)
        for decode, size in left:
            await self._run_large(ticket, size, partial(decode, size))

    async def _run_large(self, ticket: Ticket, size: int, work: Callable[[], None]) -> None:
        """Waits for a thread and for `size` bytes of memory."""
        admission = ticket.admission
        admission.account.check_size(ticket.memory.size + size)
        others = {large.ticket for large in self._waiting}
        if ticket not in others and len(others) >= _WAITING_SHARE * admission.max_requests:
            raise OverloadedError("too many large images wait to be decoded; retry soon")
        claims = [Claim(admission.decoding), Claim(admission.account)]
        large = _LargeDecode(ticket, size, claims, asyncio.get_running_loop().create_future())
        self._waiting.append(large)
        self._grant()
        try:
            await large.granted
        except asyncio.CancelledError:
            self._end(large)
            raise
        # A decode can't be stopped, so its claim outlasts a caller who leaves.
        decoding = self._for_large.run(work)
        decoding.add_done_callback(lambda _: self._end(large))
        decoding.add_done_callback(asyncio.Future.exception)  # or asyncio logs an unread exception
        await asyncio.shield(decoding)

    def _end(self, large: _LargeDecode) -> None:
        for claim in large.claims:
            claim.set(0)
        self._running.discard(large)
        self._grant()

    def _grant(self) -> None:
        """Grants in arrival order, but a decode that fits in the reserve may pass blocked ones."""
        is_blocked = False
        for large in self._waiting:
            if large.granted.done() or len(self._running) == self._count:
                continue
            if is_blocked and large.size > _tightest(large.ticket.admission).reserve:
                continue
            try:
                for claim in large.claims:
                    claim.grow(large.size)
            except PixrelayError as error:
                large.claims[0].set(0)
                is_blocked = bool(self._running)
                if not is_blocked:  # no running decode will free any memory
                    large.granted.set_exception(error)
            else:
                self._running.add(large)
                large.granted.set_result(None)
        self._waiting = [large for large in self._waiting if not large.granted.done()]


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
