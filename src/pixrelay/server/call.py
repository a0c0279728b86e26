"""One inference request's passage through a service: its identity, deadline and timings."""

import asyncio
import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from pixrelay.errors import BadInputError, quoted
from pixrelay.protocol import headers as names

_SAFE_ID = re.compile(r"[ -~]{1,128}")  # it is echoed in a header and written to logs


class Call:
    def __init__(self, protocol: str, headers: dict[str, str], timeout: float) -> None:
        self.protocol = protocol
        self.headers = headers
        # Taken out, because the request is to this service: a hop must not pass it on.
        self.answers_wanted = headers.pop(names.ANSWERS, "")
        given = headers.get(names.REQUEST_ID, "")
        self.id = given if _SAFE_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"
        self.model = ""  # set once the name is known to exist, which bounds the metrics' labels
        self.started = monotonic()
        self.deadline = self.started + timeout
        self.timer = asyncio.timeout(timeout)
        self.abandoned = False
        self.stages: list[tuple[str, float, float]] = []  # name, start, end
        self.has_slot = False
        self.held_bytes = 0
        self.crops: dict[int, bytes] | None = None  # PNGs of what the model saw, when asked for

    @property
    def remaining(self) -> float:
        return self.deadline - monotonic()

    def limit_to(self, seconds: float | None) -> None:
        """A caller may shorten the deadline, never lengthen it."""
        if seconds is not None and self.started + seconds < self.deadline:
            self.deadline = self.started + seconds
            if not self.timer.expired():
                self.timer.reschedule(asyncio.get_running_loop().time() + self.remaining)

    def limit_to_header(self) -> None:
        if (text := self.headers.get(names.TIMEOUT)) is None:
            return
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not seconds >= 0:
            raise BadInputError(f"{names.TIMEOUT}: expected seconds, got {quoted(text)}")
        self.limit_to(seconds)

    def abandon(self, _: object) -> None:
        """The caller has gone: stop the work wherever it is."""
        self.abandoned = True
        with suppress(RuntimeError):  # the work ended while the news was on its way
            self.limit_to(0)

    def stage(self, name: str) -> "_Stage":
        return _Stage(self.stages, name, monotonic())

    def stage_seconds(self) -> dict[str, float]:
        """Summed over a request's parts, which may overlap in time."""
        totals: dict[str, float] = {}
        for name, start, end in self.stages:
            totals[name] = totals.get(name, 0) + end - start
        return totals

    def reply_headers(self) -> dict[str, str]:
        if names.FINGERPRINT in self.headers:  # a transformer reads neither
            return {}
        stages = {**self.stage_seconds(), "total": monotonic() - self.started}
        timing = ", ".join(f"{name};dur={seconds * 1000:.2f}" for name, seconds in stages.items())
        return {names.REQUEST_ID: self.id, "server-timing": timing}


@dataclass(slots=True)
class _Stage:
    """Times a `with` block. Every request has several, and a generator would cost more."""

    stages: list[tuple[str, float, float]]
    name: str
    start: float

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stages.append((self.name, self.start, monotonic()))
