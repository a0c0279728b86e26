"""Who gets in: the bounds on work and bytes in progress.

Everything here runs on the event loop, so the counts need no lock.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError
from pixrelay.process import metrics
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT
from pixrelay.protocol import jsontext
from pixrelay.serving.account import Account
from pixrelay.serving.budget import Budget, Claim
from pixrelay.settings import BUFFERED_BYTES, DECODE_BYTES, MIB, REQUESTS_A_MODEL, ServerSettings
from pixrelay.tensors import Tensors, byte_total, element_total

MAX_HEADER_BYTES = 64 << 10
COPIES = 3  # of a body or tensor, at most: as it came, as it is parsed, and as it is sent on
_BYTES_A_JSON_VALUE = 24  # as --max-buffered-bytes counts it
_OUTPUT_COPIES = 4  # the parts, the whole, the reply, and the transport's
_BYTES_AS_TEXT = 32  # for a value, in JSON or in gRPC's typed contents
_MOST_MODELS = 256  # someone else's predictor may answer to any name
# Callers that retry the moment they are refused would take the cores from the model.
_PROMPT_REFUSALS = 256  # in a burst
_PROMPT_REFUSALS_A_SECOND = 150
_LATE_REFUSAL = 0.7
_MOST_LATE_REFUSALS = 512  # each keeps a connection's buffers
_ACCOUNT_A_LATE_REFUSAL = 4 * MIB


class Admission:
    def __init__(self, settings: ServerSettings) -> None:
        self.requests = 0
        self.most_requests = settings.max_concurrent_requests or REQUESTS_A_MODEL
        self.account = Account(settings)
        self.buffered = self._budget(
            settings.max_buffered_bytes, BUFFERED_BYTES, "--max-buffered-bytes"
        )
        self.decoding = self._budget(settings.max_decode_bytes, DECODE_BYTES, "--max-decode-bytes")
        self._counts_by_model = settings.max_concurrent_requests is None
        self._tickets: dict[str, set[Ticket]] = {"": set()}  # by model, once that is known
        self._prompt_refusals = float(_PROMPT_REFUSALS)
        self._last_refusal = 0.0
        self._late_refusals = 0

    def _budget(self, stated: int | None, default: int, flag: str) -> Budget:
        if stated:
            return Budget(stated, flag, has_reserve=False)
        return Budget(default if self.account.size == math.inf else math.inf, flag)

    def check_room(self, model: str = "") -> None:
        requests = len(self._tickets[model]) if self._counts_by_model else self.requests
        if requests >= self.most_requests:
            raise OverloadedError(
                f"{requests} requests are in progress (--max-concurrent-requests); retry soon"
            )

    def places_for(self, model: str) -> set["Ticket"]:
        """The model's requests in progress. Raises OverloadedError if they have had their share."""
        if model not in self._tickets:
            if len(self._tickets) > _MOST_MODELS:
                self._tickets = {name: t for name, t in self._tickets.items() if t or not name}
            self._tickets[model] = set()
        if self._counts_by_model:
            self.check_room(model)
        tickets = self._tickets[model]
        if model and len(self._tickets) > 2:  # it has other models
            self._check_half(self.account, lambda: sum(t.memory.counted for t in tickets))
            self._check_half(self.buffered, lambda: sum(t.buffers.counted for t in tickets))
        return tickets

    def _check_half(self, budget: Budget, held_by_model: Callable[[], int]) -> None:
        if budget.held > budget.size / 2 and held_by_model() > budget.size / 2:
            raise OverloadedError(
                f"this model's requests hold over half of the memory ({budget.flag}); retry soon"
            )

    def count_requests(self, change: int) -> None:
        self.requests += change
        metrics.IN_PROGRESS.set(self.requests)

    async def pace_refusal(self) -> None:
        """Returns at once, unless refusals have been too frequent."""
        now = monotonic()
        earned = (now - self._last_refusal) * _PROMPT_REFUSALS_A_SECOND
        # Late refusals count too, so that none is prompt until the overload has ended.
        left = min(self._prompt_refusals + earned, _PROMPT_REFUSALS) - 1
        self._prompt_refusals, self._last_refusal = max(left, -_PROMPT_REFUSALS), now
        most = min(_MOST_LATE_REFUSALS, self.account.size / _ACCOUNT_A_LATE_REFUSAL)
        if left < 0 and self._late_refusals < most:
            self._late_refusals += 1
            try:
                await asyncio.sleep(_LATE_REFUSAL)
            finally:
                self._late_refusals -= 1


class Ticket:
    """One request's share of those bounds. What it claims, it has until it is released."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self.memory = Claim(admission.account)
        self.buffers = Claim(admission.buffered)
        self._places: set[Ticket] | None = None
        self._prepaid = 0
        self._for_parsing = 0

    def take_slot(self) -> None:
        self.admission.check_room()
        self.admission.count_requests(1)
        self._places = self.admission.places_for("")
        self._places.add(self)

    def assign(self, model: str) -> None:
        if self._places is not None:
            places = self.admission.places_for(model)
            self._places.remove(self)
            self._places = places
            places.add(self)

    def hold(self, size: int) -> None:
        """For a body or a tensor."""
        self.memory.grow(COPIES * size)
        try:
            self.buffers.grow(size)
        except OverloadedError:
            self.memory.set(self.memory.size - COPIES * size)
            raise

    def free(self, size: int) -> None:
        # A cancelled part may unwind after its request was released.
        self.buffers.set(max(0, self.buffers.size - size))
        self.memory.set(max(0, self.memory.size - COPIES * size))

    def charge(self, size: int) -> None:
        """For what the reply is made of. What `expect_outputs` has claimed is used first."""
        if size > self._prepaid:
            self.memory.grow(size - self._prepaid)
        self._prepaid = max(0, self._prepaid - size)

    def expect_outputs(self, size: int, values: int, *, as_text: bool) -> None:
        """Claims ahead, so that no work is done for a request that would then be refused."""
        self.memory.grow(cost := _OUTPUT_COPIES * size + _BYTES_AS_TEXT * values * as_text)
        self._prepaid += cost

    def charge_outputs(self, outputs: Tensors) -> None:
        self.charge(_OUTPUT_COPIES * byte_total(outputs))

    def free_outputs(self, outputs: Tensors) -> None:
        self.memory.set(max(0, self.memory.size - _OUTPUT_COPIES * byte_total(outputs)))

    def charge_text(self, outputs: Tensors) -> None:
        self.charge(_BYTES_AS_TEXT * element_total(outputs))

    def hold_for_parsing(self, body: bytes) -> None:
        """Two bytes of JSON can be a value, which costs far more once it is parsed."""
        if len(body) > LARGE_BINARY and jsontext.looks_like_json(body):
            self.buffers.grow(_BYTES_A_JSON_VALUE * jsontext.count(body, ","))
        if self.admission.account.size < math.inf:
            self.expect_parsing(jsontext.parsed_size(body))

    def expect_parsing(self, size: int) -> None:
        """Only the largest size counts, since JSON in a payload may have been the body's too."""
        if size > self._for_parsing:
            self.memory.grow(size - self._for_parsing)
            self._for_parsing = size

    def replace_text(self, text: bytes, numbers: Tensors) -> bool:
        """Counts tensors in place of their much larger JSON. If True, the caller drops the text."""
        if len(text) <= LARGE_TEXT or any(array.dtype == object for array in numbers.values()):
            return False
        self.buffers.set(min(self.buffers.size, size := byte_total(numbers)))
        self.memory.set(min(self.memory.size, COPIES * size))
        self._for_parsing = 0
        return True

    def hold_unsent(self, size: int) -> None:
        """For a reply that waits for a slow reader, of which the transport may have a copy."""
        self.buffers.set(size)
        self.memory.set(2 * size)

    def release(self) -> None:
        self.buffers.set(0)
        self.memory.set(0)
        if self._places is not None:
            self._places.remove(self)
            self._places = None
            self.admission.count_requests(-1)


def body_too_large(limit: int) -> LimitError:
    return LimitError(f"the request is over the limit of {limit} bytes (--max-body-bytes)")
