"""Who gets in: the API key, and the bounds on work and bytes in progress.

Everything here runs on the event loop, so the counts need no lock.
"""

import asyncio
import hmac
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError, UnauthenticatedError
from pixrelay.process import metrics
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT
from pixrelay.protocol import jsontext
from pixrelay.protocol.headers import API_KEY, Headers
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Tensors, byte_total

MAX_HEADER_BYTES = 64 << 10
_BYTES_A_JSON_VALUE = 24
# Callers that retry the moment they are refused would take the cores from the model.
_PROMPT_REFUSALS = 256  # in a burst
_PROMPT_REFUSALS_A_SECOND = 150
_LATE_REFUSAL = 0.7
_MOST_LATE_REFUSALS = 512  # each keeps a connection's buffers


class Admission:
    def __init__(self, settings: ServerSettings) -> None:
        self.requests = 0
        self.bytes = 0
        self.max_bytes = settings.max_buffered_bytes
        self._max_requests = settings.max_concurrent_requests
        self._key = (settings.api_key or "").strip().encode()
        self._prompt_refusals = float(_PROMPT_REFUSALS)
        self._last_refusal = 0.0
        self._late_refusals = 0

    def authenticate(self, headers: Headers) -> None:
        if not self._key:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (headers.get(API_KEY, ""), token.strip() if scheme.lower() == "bearer" else "")
        if not any(hmac.compare_digest(key.encode(), self._key) for key in offered):
            raise UnauthenticatedError(
                f"{'wrong' if any(offered) else 'no'} API key; "
                "send 'Authorization: Bearer KEY' or 'X-API-Key: KEY'"
            )

    def check_room(self) -> None:
        if self.requests >= self._max_requests:
            raise OverloadedError(
                f"{self.requests} requests are in progress (--max-concurrent-requests); retry soon"
            )

    def count_unsent(self, change: int) -> None:
        """Replies that wait for slow readers take room from new requests."""
        self.bytes += change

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
        if left < 0 and self._late_refusals < _MOST_LATE_REFUSALS:
            self._late_refusals += 1
            try:
                await asyncio.sleep(_LATE_REFUSAL)
            finally:
                self._late_refusals -= 1


class Ticket:
    """One request's share of those bounds."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._has_slot = False
        self._bytes = 0

    def take_slot(self) -> None:
        self._admission.check_room()
        self._admission.count_requests(1)
        self._has_slot = True

    def hold(self, size: int) -> None:
        """Counts `size` bytes until the request ends. A request that is alone always fits."""
        total, most = self._admission.bytes, self._admission.max_bytes
        if total + size > most and total > self._bytes:
            raise OverloadedError(
                f"requests in progress hold {total} of {most} bytes "
                "(--max-buffered-bytes); retry soon"
            )
        self._bytes += size
        self._admission.bytes += size

    def free(self, size: int) -> None:
        size = min(size, self._bytes)  # a cancelled part may unwind after its request was released
        self._bytes -= size
        self._admission.bytes -= size

    def hold_for_parsing(self, body: bytes) -> None:
        """Two bytes of JSON can be a value, which costs far more once it is parsed."""
        if len(body) > LARGE_BINARY and jsontext.looks_like_json(body):
            self.hold(_BYTES_A_JSON_VALUE * jsontext.count(body, ","))

    def replace_text(self, text: bytes, numbers: Tensors) -> bool:
        """Counts tensors in place of their much larger JSON. If True, the caller drops the text."""
        if len(text) <= LARGE_TEXT or any(array.dtype == object for array in numbers.values()):
            return False
        self.free(max(0, self._bytes - byte_total(numbers)))
        return True

    def release(self) -> None:
        self.free(self._bytes)
        if self._has_slot:
            self._admission.count_requests(-1)


def body_too_large(limit: int) -> LimitError:
    return LimitError(f"the request is over the limit of {limit} bytes (--max-body-bytes)")
