"""Looks at each answered request, for the top score's histogram and for `--record`.

The caller has its answer by then, so nothing here may fail the request.
"""

import logging
from typing import TYPE_CHECKING

from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import SEEN
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.account import Account
from pixrelay.serving.answered import Answered, rows_in
from pixrelay.serving.call import Call
from pixrelay.settings import ServerSettings

if TYPE_CHECKING:
    from pixrelay.serving.recording.recorder import Recorder

log = logging.getLogger(__name__)


class Sampler:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._recorder: Recorder | None = None
        self._warnings: set[str] = set()  # that have been logged

    async def start_recording(self, account: Account) -> None:
        if place := self._settings.record:
            from pixrelay.serving.recording.recorder import Recorder

            self._recorder = await Recorder.start(place, self._settings, account)

    def look_at(self, call: Call, request: Request, reply: Reply) -> Answered | None:
        """Call it before the reply is encoded. None if there is nothing to count or record."""
        is_counted = self._settings.metrics and not call.headers.get(SEEN)
        if not (is_counted or self._recorder) or reply.outcome[0] != 200:
            return None
        try:
            if rows := rows_in(request, reply):
                return Answered(rows, request, reply)
        except Exception:
            self._warn_once("an answer could not be counted or recorded", is_fault=True)
        else:
            if self._recorder and request.fingerprint:
                self._warn_once("--record keeps no tensors; give it to the transformer, if any")
        return None

    def take(self, call: Call, request: Request, info: ModelInfo, answered: Answered) -> None:
        """Call it once the request has succeeded."""
        if not call.headers.get(SEEN):
            call.top_scores = answered.top_scores
        if self._recorder:
            try:
                self._recorder.consider(call, request, info, answered)
            except Exception:
                self._warn_once("an answer could not be recorded", is_fault=True)

    def _warn_once(self, message: str, *, is_fault: bool = False) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, exc_info=is_fault)

    async def close(self) -> None:
        if self._recorder:
            await self._recorder.close()
