"""Admission control: the bounds on in-flight requests, and on the memory that they hold.

Everything here runs on the event loop, so the counts need no lock.
"""

import asyncio
import math
from collections.abc import Iterable
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError
from pixrelay.process import metrics
from pixrelay.process.threads import LARGE_TEXT
from pixrelay.serving.account import Account
from pixrelay.serving.budget import Budget, Claim
from pixrelay.settings import BUFFERED_BYTES, DECODE_BYTES, MIB, REQUESTS_PER_MODEL, ServerSettings
from pixrelay.tensors import Tensors, byte_total

MAX_HEADER_BYTES = 64 << 10
# The memory to claim for each byte or value.
BUFFER_COPIES = 3  # of a body or tensor: as received, as parsed, and as sent on
OUTPUT_COPIES = 4  # of an output: the parts, the joined tensor, the reply, and the transport's
BYTES_AS_TEXT = 32  # for a value, in JSON or in gRPC's typed contents
# Callers that retry the moment they are refused would take the cores from the model, so refusals
# draw on a token bucket, and are delayed when it is empty.
_REFUSAL_BURST = 256
_REFUSALS_PER_SECOND = 150
_REFUSAL_DELAY = 0.7
_MAX_DELAYED_REFUSALS = 512  # each keeps a connection's buffers
_BYTES_PER_DELAYED_REFUSAL = 4 * MIB


class Admission:
    def __init__(self, settings: ServerSettings) -> None:
        self.requests = 0
        self.max_requests = settings.max_concurrent_requests or REQUESTS_PER_MODEL
        self.account = Account(settings)
        self.buffered = self._budget(
            settings.max_buffered_bytes, BUFFERED_BYTES, "--max-buffered-bytes"
        )
        self.decoding = self._budget(settings.max_decode_bytes, DECODE_BYTES, "--max-decode-bytes")
        self._is_per_model = settings.max_concurrent_requests is None
        self._in_flight: dict[str, set[Ticket]] = {}  # by model
        self._first_model = ""
        self._has_several_models = False
        self._refusal_tokens = float(_REFUSAL_BURST)
        self._last_refusal = 0.0
        self._delayed_refusals = 0

    def _budget(self, stated: int | None, default: int, flag: str) -> Budget:
        if stated:
            return Budget(stated, flag, has_reserve=False)
        return Budget(default if self.account.size == math.inf else math.inf, flag)

    def check_room(self, model: str = "") -> None:
        requests = len(self._in_flight.get(model, ())) if self._is_per_model else self.requests
        if requests >= self.max_requests:
            raise OverloadedError(
                f"{requests} requests are in progress (--max-concurrent-requests); retry soon"
            )

    def admit(self, ticket: "Ticket") -> None:
        """Counts a request as in flight, before its model is known."""
        self.check_room()
        self.requests += 1
        metrics.IN_PROGRESS.set(self.requests)
        self._move(ticket, "")

    def assign(self, ticket: "Ticket", model: str) -> None:
        """Raises OverloadedError if the model's requests have had their share."""
        if self._is_per_model:
            self.check_room(model)
        self._first_model = self._first_model or model
        self._has_several_models |= model != self._first_model
        if self._has_several_models:
            tickets = self._in_flight.get(model, ())
            _check_half(self.account, (each.memory for each in tickets))
            _check_half(self.buffered, (each.buffers for each in tickets))
        self._move(ticket, model)

    def dismiss(self, ticket: "Ticket") -> None:
        """Gives back all that a request has, whether or not it was admitted."""
        ticket.reset_to(0)
        if ticket.model is not None:
            self._move(ticket, None)
            self.requests -= 1
            metrics.IN_PROGRESS.set(self.requests)

    def _move(self, ticket: "Ticket", model: str | None) -> None:
        if ticket.model is not None:
            (tickets := self._in_flight[ticket.model]).remove(ticket)
            if not tickets:  # drop the entry: a third-party predictor may accept any name
                del self._in_flight[ticket.model]
        if model is not None:
            self._in_flight.setdefault(model, set()).add(ticket)
        ticket.model = model

    async def pace_refusal(self) -> None:
        """Returns at once, unless refusals have been too frequent."""
        now = monotonic()
        earned = (now - self._last_refusal) * _REFUSALS_PER_SECOND
        # Delayed refusals take tokens too, so that all are delayed until the overload has ended.
        left = min(self._refusal_tokens + earned, _REFUSAL_BURST) - 1
        self._refusal_tokens, self._last_refusal = max(left, -_REFUSAL_BURST), now
        most = min(_MAX_DELAYED_REFUSALS, self.account.size / _BYTES_PER_DELAYED_REFUSAL)
        if left < 0 and self._delayed_refusals < most:
            self._delayed_refusals += 1
            try:
                await asyncio.sleep(_REFUSAL_DELAY)
            finally:
                self._delayed_refusals -= 1


def _check_half(budget: Budget, of_one_model: Iterable[Claim]) -> None:
    half = budget.size / 2
    if budget.held > half and sum(claim.counted for claim in of_one_model) > half:
        raise OverloadedError(
            f"this model's requests hold over half of the memory ({budget.flag}); retry soon"
        )


class Ticket:
    """The memory that one request has claimed. It claims before it allocates.

    A `size` counts against --memory-limit, and `buffered` against --max-buffered-bytes. A claim
    raises LimitError if it could never fit, and NoRoomError if it doesn't fit now.
    """

    def __init__(self, admission: Admission, prepaid: int = 0) -> None:
        self.admission = admission
        self.model: str | None = None  # None until it is admitted; empty until the model is known
        self.memory = Claim(admission.account, prepaid)
        self.buffers = Claim(admission.buffered, prepaid)
        self._reserved = 0
        self._for_parsing = 0

    def claim(self, size: int, buffered: int = 0) -> None:
        """Claims until the request ends. An unbuffered claim draws on the reservation first."""
        covered = 0 if buffered else min(size, self._reserved)
        self.memory.grow(size - covered)
        self._reserved -= covered
        try:
            self.buffers.grow(buffered)
        except OverloadedError:
            self.release(size)
            raise

    def reserve(self, size: int) -> None:
        """Reserves memory for later claims, so that a refusal comes before any work is done."""
        self.memory.grow(size)
        self._reserved += size

    def claim_for_parsing(self, size: int) -> None:
        """Only the largest size counts, since a payload's JSON may be counted in the body's too."""
        self.claim(max(0, size - self._for_parsing))
        self._for_parsing = max(size, self._for_parsing)

    def borrow(self) -> Claim:
        """An empty claim for a `with` block to grow. It ends with the block."""
        return self.memory.beside()

    def release(self, size: int, buffered: int = 0) -> None:
        # A cancelled part may unwind after its request has ended.
        self.memory.set(max(0, self.memory.size - size))
        self.buffers.set(max(0, self.buffers.size - buffered))

    def reset_to(self, size: int, buffered: int = 0) -> None:
        """Replaces all claims, and is never refused: this memory is in use already."""
        self.memory.set(size)
        self.buffers.set(buffered)
        self._reserved = self._for_parsing = 0


def drop_json(ticket: Ticket, text: bytes, inputs: Tensors) -> None:
    """Shrinks the claim from the JSON's size to the tensors'. The caller must drop the JSON."""
    if len(text) > LARGE_TEXT and all(array.dtype != object for array in inputs.values()):
        ticket.reset_to(BUFFER_COPIES * (size := byte_total(inputs)), buffered=size)


def body_too_large(limit: int) -> LimitError:
    return LimitError(f"the request is over the limit of {limit} bytes (--max-body-bytes)")
