"""The models that a lazy predictor has in memory. The list is fetched only on demand."""

import asyncio
import math
from contextlib import suppress
from time import monotonic

from pixrelay.client.connection import Connection
from pixrelay.errors import PixrelayError
from pixrelay.protocol.headers import Headers

_TIMEOUT = 1.0  # a predictor that takes longer is unready by then


class Holdings:
    def __init__(self) -> None:
        self.models: set[str] = set()
        self._read_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    @property
    def age(self) -> float:
        return monotonic() - self._read_at

    def refresh(self, connection: Connection, headers: Headers) -> asyncio.Task[None]:
        """Concurrent callers share one fetch."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read(connection, headers))
        return self._reading

    async def _read(self, connection: Connection, headers: Headers) -> None:
        before = self.models.copy()
        with suppress(PixrelayError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                index = await connection.index(headers, ready_only=True)
            answered_meanwhile = self.models - before
            self.models = {entry["name"] for entry in index} | answered_meanwhile
        self._read_at = monotonic()
