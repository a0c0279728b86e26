"""Chooses the requests to record, and queues them for a writer that no request waits for.

Everything here runs on the event loop. A photo that finds no room in the queue is dropped.
"""

import asyncio
import logging
import random
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from pixrelay.errors import LimitError, NoRoomError, StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.process import metrics
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.headers import SEEN
from pixrelay.protocol.request import Request
from pixrelay.serving.account import Account
from pixrelay.serving.answered import Answered
from pixrelay.serving.budget import Claim
from pixrelay.serving.call import Call
from pixrelay.serving.recording.samples import Photo, Sample, may_hold_a_photo, photos_of
from pixrelay.serving.recording.writers import Writer, writer_for
from pixrelay.settings import MIB, ServerSettings
from pixrelay.stores import StoreFullError, StoreUnavailableError
from pixrelay.stores.recordings import OTHER_MODELS, folder_for, recorded_name

log = logging.getLogger(__name__)

_QUEUE_BYTES = 64 * MIB
_BATCH_SECONDS = 2.0
_CHECK_SECONDS = 5.0  # the longest that a store may delay the start
_FLUSH_SECONDS = 4.0  # the chart's grace period leaves 5 s after the last request
_WARN_EVERY = 60.0
_LONGEST_ID = 128


async def checked_writer(place: str, limit: int) -> Writer:
    """Refuses a place that is wrong. One that is down or full must not stop the service."""
    try:
        writer = writer_for(place, limit)
        try:
            await asyncio.wait_for(in_daemon_thread(writer.check), _CHECK_SECONDS)
        except (StoreUnavailableError, StoreFullError, TimeoutError) as error:
            cause = str(error) or f"no answer from {writer.address} in {_CHECK_SECONDS:g} s"
            log.warning("--record: %s; photos are dropped until that changes", cause)
    except StartupError as error:
        raise StartupError(f"--record: {error}") from None
    return writer


class Recorder:
    def __init__(self, writer: Writer, settings: ServerSettings, account: Account) -> None:
        self._writer, self._settings, self._account = writer, settings, account
        self._waiting: list[Sample] = []
        self._in_writing = 0  # samples
        self._claim = Claim(account)  # for both of those
        self._is_due = asyncio.Event()
        self._is_closing = False
        self._next_warning: dict[str, float] = {}  # by the reason for a drop
        self._writing = asyncio.create_task(self._keep_writing())

    @classmethod
    async def start(cls, place: str, settings: ServerSettings, account: Account) -> "Recorder":
        writer = await checked_writer(place, settings.record_limit)
        below = settings.record_below
        log.warning(
            "recording is on: the photos of %g%% of requests%s are kept in %s",
            100 * settings.record_share,
            f", and all whose top score is below {below:g}," if below else "",
            writer.address,
        )
        return cls(writer, settings, account)

    def consider(self, call: Call, request: Request, info: ModelInfo, answered: Answered) -> None:
        """Takes every photo of a request that is drawn, and of any other the unsure ones."""
        is_drawn = random.random() < self._settings.record_share
        below = self._settings.record_below or 0
        for index, score in enumerate(answered.top_scores):
            if not (is_drawn or (score is not None and score < below)):
                continue
            if not (payloads := [*filter(may_hold_a_photo, answered.rows[index])]):
                continue
            about = {
                "request_id": call.id,
                **({"v2_id": request.id[:_LONGEST_ID]} if request.id else {}),
                "model": info.name,
                "version": call.version,
                "digest": call.digest,
                **({"members": call.members} if call.members else {}),
                "reason": "share" if is_drawn else "below",
                "top_score": None if score is None else round(score, 6),
            }
            # A third-party predictor may accept any name, so there the caller chooses it.
            is_callers = info.is_foreign and not self._settings.model_name
            folder = folder_for(OTHER_MODELS if is_callers else info.name)
            name, answer = recorded_name(call.headers.get(SEEN, "")), answered.answer_text(index)
            replayed = name and f"{folder}/{name}"
            self._queue(Sample(payloads, folder, datetime.now(UTC), about, answer, replayed))

    def _queue(self, sample: Sample) -> None:
        # Within half of the account's reserve, the queue leaves room for the largest request.
        most = min(_QUEUE_BYTES, self._account.reserve / 2 or _QUEUE_BYTES)
        if self._claim.size + (memory := sample.memory) <= most:
            with suppress(NoRoomError, LimitError):
                self._claim.grow(memory)
                self._waiting.append(sample)
                if self._claim.size > most / 4:
                    self._is_due.set()
                return
        self._drop(1, "queue", f"the queue for {self._writer.address} has no room")

    def _drop(self, photos: int, reason: str, cause: object) -> None:
        metrics.DROPPED[reason].inc(photos)
        if monotonic() >= self._next_warning.get(reason, 0):
            self._next_warning[reason] = monotonic() + _WARN_EVERY
            log.warning("recording drops photos: %s", cause)

    async def _keep_writing(self) -> None:
        while self._waiting or not self._is_closing:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), _BATCH_SECONDS)
            if not self._is_closing:
                self._is_due.clear()
            if self._waiting:
                await self._write_batch()

    async def _write_batch(self) -> None:
        batch, self._waiting, memory = self._waiting, [], self._claim.size
        self._in_writing = len(batch)
        try:
            photos = await in_daemon_thread(self._new_photos, batch)
            written, error = await self._writer.write(photos)
            metrics.RECORDED.inc(written)
            if error:
                reason = "full" if isinstance(error, StoreFullError) else "store"
                self._drop(len(photos) - written, reason, error)
        except Exception as error:
            self._drop(len(batch), "store", repr(error))
        self._in_writing = 0
        self._claim.set(self._claim.size - memory)

    def _new_photos(self, batch: list[Sample]) -> list[Photo]:
        """Leaves out replays, or each run over a recording would add copies to it. This blocks.

        Names are random, so only a caller who can read the recording can name a photo in it.
        """
        found = {path for path in {s.replayed for s in batch} if path and self._writer.has(path)}
        return photos_of(sample for sample in batch if sample.replayed not in found)

    async def close(self) -> None:
        """Writes what is queued, unless the store is too slow for the grace period."""
        self._is_closing = True
        self._writer.deadline = monotonic() + _FLUSH_SECONDS * 3 / 4
        self._is_due.set()
        try:
            await asyncio.wait_for(self._writing, _FLUSH_SECONDS)
        except TimeoutError:
            lost = self._in_writing + len(self._waiting)
            log.warning("%d photos were not recorded: %s is too slow", lost, self._writer.address)
        self._claim.set(0)
