"""The state of one inference request in a service: its identity, deadline and timings."""

import asyncio
import copy
import math
import random
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import quote

from pixrelay.errors import BadInputError, OverloadedError, StaleModelError, quoted
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import headers as names
from pixrelay.serving.admission import Ticket

_SAFE_ID = re.compile(r"[ -~]{1,128}")  # it is echoed in a header and written to logs
_PAUSE = 0.05
# The seconds for which a later step of a request waits for room. It must give up in the end, since
# others that wait may be what holds the memory.
_STEP_PATIENCE = 10.0


class Call:
    def __init__(
        self,
        protocol: str,
        headers: dict[str, str],
        timeout: float,
        ticket: Ticket,
        started: float = 0,
    ) -> None:
        self.protocol = protocol
        self.headers = headers
        self.ticket = ticket
        given = headers.get(names.REQUEST_ID, "")
        self.id = given if _SAFE_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"
        self.model = ""  # set once the name is known to exist, which bounds the metrics' labels
        self.asked_version = ""
        self.version = self.digest = ""  # of the model that answers, if known
        self.members: tuple[str, ...] = ()  # of a pipeline, each as NAME/VERSION
        self.regions: dict[str, int] = {}  # how many tiles and crops its photos have needed
        self.started = started or monotonic()
        self.deadline = self.started + timeout
        self.timer = asyncio.timeout(self.remaining)
        self.stages: list[tuple[str, float, float]] = []  # name, start, end
        self.parts_admitted = 0  # parts of the request that a Runner has taken
        self._waits_until = 0.0
        self.attempts = 0  # on the hop, since the predictor last answered
        self.preprocessed: dict[object, asyncio.Future[Any]] = {}  # hook results, by payload
        self.top_scores: Sequence[float | None] = ()  # of its photos, once it is answered
        self.abandoned = False
        self.outcome = 499, "the caller hung up"  # nginx's status; it is counted, never sent

    @property
    def remaining(self) -> float:
        return self.deadline - monotonic()

    def route_to(self, info: ModelInfo) -> None:
        """Records which model answers, and refuses a request that was prepared for another."""
        version = self.asked_version if self.asked_version in info.versions else info.version
        self.model, self.version, self.digest = info.name, version, info.digest
        self.members = info.members
        self.regions.clear()  # the request may be starting again
        if not info.accepts(self.headers.get(names.FINGERPRINT)):
            raise StaleModelError("the request was prepared for another model; read its metadata")

    def step(self, model: str, version: str, ticket: Ticket) -> "Call":
        """A call to one model on this request's behalf, with the same id, deadline and timings.

        It waits for room, since a refusal would waste the work that the request has done.
        """
        step = copy.copy(self)
        step.model, step.asked_version, step.ticket = model, version, ticket
        step._waits_until = monotonic() + _STEP_PATIENCE
        return step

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
        with suppress(RuntimeError):  # the work has just ended
            self.limit_to(0)

    async def wait_for_room(self) -> bool:
        """Pauses before a retry, or returns False if a full queue should refuse the request.

        Once one part of a request is admitted, the others wait, since that part may be what fills
        the queue.
        """
        if waits := self.parts_admitted > 0 or monotonic() < self._waits_until:
            await asyncio.sleep(_PAUSE)
        return waits

    async def when_there_is_room(self, claim: Callable[..., None], *sizes: int) -> None:
        while True:
            try:
                return claim(*sizes)
            except OverloadedError:
                if not await self.wait_for_room():
                    raise

    def end(self) -> None:
        self.ticket.admission.dismiss(self.ticket)
        while self.preprocessed:
            self.preprocessed.popitem()[1].cancel()

    def stage(self, name: str) -> "_Stage":
        return _Stage(self.stages, name, monotonic())

    def stage_seconds(self) -> dict[str, float]:
        """Summed over a request's parts, which may overlap in time."""
        totals: dict[str, float] = {}
        for name, start, end in self.stages:
            totals[name] = totals.get(name, 0) + end - start
        return totals

    def reply_headers(self) -> tuple[tuple[str, str], ...]:
        stages = {**self.stage_seconds(), "total": monotonic() - self.started}
        timing = ", ".join(f"{name};dur={seconds * 1000:.2f}" for name, seconds in stages.items())
        of_model = _model_headers(self.version, self.digest, self.members)
        return (names.REQUEST_ID, self.id), ("server-timing", timing), *of_model


@lru_cache(256)
def _model_headers(
    version: str, digest: str, members: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    """Escapes and truncates the values, since an archive or another server may set any text."""
    known = (names.MODEL_VERSION, version), (names.MODEL_DIGEST, digest)
    sent = [(name, quote(text[:128], safe=":+")) for name, text in known if text]
    if members:
        sent.append((names.PIPELINE_MODELS, ", ".join(quote(each[:256]) for each in members)))
    return tuple(sent)


@dataclass(slots=True)
class _Stage(AbstractContextManager[object]):
    """Times a `with` block. Every request has several, and a generator would cost twice as much."""

    stages: list[tuple[str, float, float]]
    name: str
    start: float

    def __exit__(self, *_: object) -> None:
        self.stages.append((self.name, self.start, monotonic()))
