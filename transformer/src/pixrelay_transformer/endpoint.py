"""One address of the predictor: its connection, its health and the models that it has."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from pixrelay import errors
from pixrelay.client import connect
from pixrelay.client.connection import Inference, Target
from pixrelay.protocol.headers import Headers
from pixrelay.serving.call import Call
from pixrelay.settings import TransformerSettings
from pixrelay.tensors import Tensors
from pixrelay_transformer.description import Description, describe_model
from pixrelay_transformer.forwarding import Forwarding

log = logging.getLogger(__name__)

_PROBE_WHILE_READY = 0.5
_PROBE_WHILE_UNREADY = 0.05
_SLOW_PROBE = 1.0
_REREAD_METADATA = 5.0
_BACK_OFF = 0.05  # how long a predictor that said 429 is believed, unless it answers first
MOST_MODELS = 256  # someone else's predictor may answer to any name


class Endpoint:
    def __init__(self, target: Target, settings: TransformerSettings) -> None:
        self.target = target
        self.connection = connect(settings.predictor_protocol, target)
        self.ready = False
        # An unready predictor that answers may be draining, and still serves if nothing else does.
        self.answering = False
        self.failure = ""  # why the last probe got no answer
        self.in_flight = 0
        self.last_used = 0.0
        self._full_until = 0.0
        self._settings = settings
        self._descriptions: dict[str, Description] = {}
        self._describing = asyncio.Lock()
        self._tasks = [asyncio.create_task(job()) for job in (self._watch, self._reread)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.connection.close()

    def is_full(self) -> bool:
        return self._full_until > monotonic()

    async def infer(self, call: Call, sent: Inference) -> Tensors:
        self.in_flight += 1
        self.last_used = monotonic()
        call.parts_in += 1
        try:
            outputs = await self.connection.infer(sent, call.remaining)
        except errors.PixrelayError as error:
            call.parts_in -= 1
            if isinstance(error, errors.OverloadedError):
                self._full_until = monotonic() + _BACK_OFF
            raise
        finally:
            self.in_flight -= 1
        self._full_until = 0
        return outputs

    async def description(self, name: str, headers: Headers) -> Description:
        if name not in self._descriptions:
            async with self._describing:  # callers that arrive together share one answer
                if name not in self._descriptions:
                    await self._describe(name, headers)
        return self._descriptions[name]

    def forget(self, name: str) -> None:
        self._descriptions.pop(name, None)

    async def _describe(self, name: str, headers: Headers) -> None:
        self._descriptions[name] = await describe_model(
            self.connection, name, headers, self._settings, self._descriptions.get(name)
        )
        if len(self._descriptions) > MOST_MODELS:
            self.forget(next(iter(self._descriptions)))

    async def _reread(self) -> None:
        """Our own predictor refuses stale work at once. Others' changes show up only here."""
        while True:
            await asyncio.sleep(_REREAD_METADATA)
            for name in list(self._descriptions):
                with suppress(errors.PixrelayError):
                    try:
                        await self._describe(name, Forwarding(self._settings).headers({}))
                    except errors.NotFoundError:
                        self.forget(name)

    async def _watch(self) -> None:
        changed = monotonic()
        while True:
            was_ready = self.ready
            await self._probe()
            if self.ready != was_ready:
                changed = monotonic()
                state = "ready" if self.ready else "not ready"
                log.info("the predictor at %s is %s", self.target.address, state)
            # Quick at first, since a start or a restart is most likely over soon.
            eager = min(_PROBE_WHILE_UNREADY + (monotonic() - changed) / 50, _PROBE_WHILE_READY)
            await asyncio.sleep(_PROBE_WHILE_READY if self.ready else eager)

    async def _probe(self) -> None:
        slow = asyncio.get_running_loop().call_later(_SLOW_PROBE, setattr, self, "ready", False)
        try:
            self.ready, self.answering, self.failure = await self.connection.ready(), True, ""
        except (errors.UnreachableError, errors.DeadlineError) as error:
            # One failure may be one pod's, of several behind this address.
            self.answering &= not self.failure and isinstance(error, errors.UnreachableError)
            self.ready, self.failure = False, str(error)
            self._descriptions.clear()  # whatever comes back may be another model
            if isinstance(error, errors.DeadlineError):  # its node may be gone: free its calls
                silent = self.connection
                self.connection = connect(self._settings.predictor_protocol, self.target)
                await silent.close()
        except errors.PixrelayError:
            self.ready, self.answering, self.failure = False, True, ""
        finally:
            slow.cancel()
