"""Who gets in: the API key, and the bounds on work and bytes in progress.

Everything here runs on the event loop, so the counts need no lock.
"""

import asyncio
import hmac
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

from pixrelay.errors import LimitError, OverloadedError, UnauthenticatedError
from pixrelay.offload import LARGE_BINARY
from pixrelay.protocol import jsontext
from pixrelay.protocol.headers import API_KEY
from pixrelay.server import metrics
from pixrelay.server.call import Call
from pixrelay.server.turns import Turns
from pixrelay.settings import ServerSettings

MAX_HEADER_BYTES = 64 << 10
_BYTES_A_JSON_VALUE = 24
# Callers that retry the moment they are refused would take the cores from the model.
_PROMPT_REFUSALS = 256  # in a burst
_PROMPT_REFUSALS_A_SECOND = 150
_LATE_REFUSAL = 0.7
_MOST_LATE_REFUSALS = 512  # each keeps a connection's buffers


class Gate:
    def __init__(self, settings: ServerSettings) -> None:
        self._key = (settings.api_key or "").strip().encode()
        self._max_requests = settings.max_concurrent_requests
        self._max_bytes = settings.max_buffered_bytes
        self._requests = 0
        self._bytes = 0
        self._prompt_refusals = float(_PROMPT_REFUSALS)
        self._last_refusal = 0.0
        self._late_refusals = 0
        self.grpc_reads = Turns()

    def authenticate(self, headers: Mapping[str, str]) -> None:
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
        if self._requests >= self._max_requests:
            raise OverloadedError(
                f"{self._requests} requests are in progress (--max-concurrent-requests); retry soon"
            )

    def take_slot(self, call: Call) -> None:
        self.check_room()
        self._requests += 1
        call.has_slot = True
        metrics.IN_PROGRESS.set(self._requests)

    def hold(self, call: Call, size: int) -> None:
        """Count `size` bytes against the call until it ends. A call that is alone always fits."""
        if self._bytes + size > self._max_bytes and self._bytes > call.held_bytes:
            raise OverloadedError(
                f"requests in progress hold {self._bytes} of {self._max_bytes} bytes "
                "(--max-buffered-bytes); retry soon"
            )
        self._bytes += size
        call.held_bytes += size

    def hold_for_parsing(self, call: Call, body: bytes) -> None:
        """Two bytes of JSON can be a value, which costs far more once it is parsed."""
        if len(body) > LARGE_BINARY and jsontext.looks_like_json(body):
            self.hold(call, _BYTES_A_JSON_VALUE * jsontext.count(body, ","))

    @contextmanager
    def holding(self, call: Call, size: int) -> Iterator[None]:
        self.hold(call, size)
        try:
            yield
        finally:
            # A cancelled part may unwind after its call has been released.
            self.hold_at_most(call, max(0, call.held_bytes - size))

    def hold_at_most(self, call: Call, size: int) -> None:
        freed = max(0, call.held_bytes - size)
        self._bytes -= freed
        call.held_bytes -= freed

    def release(self, call: Call) -> None:
        self.hold_at_most(call, 0)
        if call.has_slot:
            self._requests -= 1
            metrics.IN_PROGRESS.set(self._requests)

    def count_unsent(self, change: int) -> None:
        """Replies that wait for slow readers take room from new requests."""
        self._bytes += change

    async def pace_refusal(self) -> None:
        """Returns at once, unless refusals have been pouring out."""
        now = monotonic()
        earned = (now - self._last_refusal) * _PROMPT_REFUSALS_A_SECOND
        # Late ones are paid for too, so that none is prompt until the flood has ebbed.
        left = min(self._prompt_refusals + earned, _PROMPT_REFUSALS) - 1
        self._prompt_refusals, self._last_refusal = max(left, -_PROMPT_REFUSALS), now
        if left < 0 and self._late_refusals < _MOST_LATE_REFUSALS:
            self._late_refusals += 1
            try:
                await asyncio.sleep(_LATE_REFUSAL)
            finally:
                self._late_refusals -= 1


def body_too_large(limit: int) -> LimitError:
    return LimitError(f"the request is over the limit of {limit} bytes (--max-body-bytes)")
