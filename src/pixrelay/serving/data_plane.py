"""The data plane. Every inference, on any route of either service, runs through `_answer`."""

import asyncio
import gc
import logging
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pixrelay import errors
from pixrelay.model.info import ModelInfo
from pixrelay.process import metrics, watchdog
from pixrelay.process.optional import require
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.metadata import SERVER_METADATA
from pixrelay.protocol.repository import READY, UNAVAILABLE, Index
from pixrelay.protocol.request import Reply, Request
from pixrelay.resolver.pipelines import with_members
from pixrelay.serving.admission import BYTES_AS_TEXT, Admission, Ticket
from pixrelay.serving.call import Call
from pixrelay.serving.keys import Keys
from pixrelay.serving.members import members_of
from pixrelay.serving.registry import Registry
from pixrelay.serving.sampler import Sampler
from pixrelay.serving.servable import Servable
from pixrelay.settings import ServerSettings
from pixrelay.tensors import element_total

if TYPE_CHECKING:
    from pixrelay.serving.tracing import Tracing

Message = TypeVar("Message")
Response = TypeVar("Response", covariant=True)
log = logging.getLogger(__name__)


class Exchange(Protocol[Message, Response]):
    """One request on one route."""

    async def receive(self) -> tuple[str, str, Message]:
        """Reads and admits the request. Returns the model's name and version, and the message."""

    @abstractmethod
    async def decode(self, message: Message, model: Servable) -> Request: ...

    @abstractmethod
    async def encode(self, request: Request, reply: Reply) -> Response: ...


class DataPlane:
    def __init__(self, service: str, settings: ServerSettings, registry: Registry) -> None:
        self.settings = settings
        self.registry = registry
        registry.after_change = self._settle_again
        self.keys = Keys(settings)
        self.admission = Admission(settings)
        self._sampler = Sampler(settings)
        self.draining = False
        self.is_closing = False  # the ports are shut, and only accepted work goes on
        self._was_ready = False
        self._tracing: Tracing | None = None
        if endpoint := settings.otlp_endpoint:
            self._tracing = require("pixrelay.serving.tracing").Tracing(service, endpoint)

    async def start_recording(self) -> None:
        await self._sampler.start_recording(self.admission.account)

    def settle(self) -> None:
        """Excludes what is loaded now from garbage collection and from the requests' budget."""
        gc.freeze()
        self.admission.account.settle()

    def _settle_again(self) -> None:
        gc.unfreeze()
        gc.collect()
        self.settle()

    def open_call(self, protocol: str, headers: dict[str, str], started: float = 0) -> Call:
        """`started` is when the request began to arrive, if that was before now."""
        timeout = self.settings.request_timeout
        return Call(protocol, headers, timeout, Ticket(self.admission), started)

    def hold_unsent(self, size: int, drop: Callable[[], object]) -> Callable[[], None]:
        """Claims memory for a reply that waits for a slow reader, and calls `drop` at the timeout.

        Returns what to call once the reply has been sent or its connection has closed.
        """
        ticket = Ticket(self.admission)
        ticket.reset_to(2 * size, buffered=size)  # the transport has a copy
        timer = asyncio.get_running_loop().call_later(self.settings.request_timeout, drop)

        def release() -> None:
            ticket.reset_to(0)
            timer.cancel()

        return release

    async def infer(self, call: Call, exchange: Exchange[Message, Response]) -> Response:
        """Answers within the deadline, and records the outcome. Raises only PixrelayError."""
        try:
            return await self._recorded(call, exchange)
        except errors.PixrelayError as error:
            _drop_frames(error)
            if isinstance(error, errors.OverloadedError):
                await self.admission.pace_refusal()
            raise

    async def _recorded(self, call: Call, exchange: Exchange[Message, Response]) -> Response:
        span = self._tracing.begin(call) if self._tracing else None
        try:
            async with call.timer:
                return await self._answer(call, exchange)
        except Exception as error:
            raise _failed(call, error) from None
        finally:
            call.end()
            self._record(call)
            if self._tracing and span:
                self._tracing.end(span, call)

    async def _answer(self, call: Call, exchange: Exchange[Message, Response]) -> Response:
        self.keys.check(call.headers)
        self.admission.check_room()
        call.limit_to_header()
        name, call.asked_version, message = await exchange.receive()
        with await self._lease(call, name) as model:
            call.route_to(model.info)
            if call.ticket.model != call.model:
                self.admission.assign(call.ticket, call.model)
            model.check_room()
            request = await exchange.decode(message, model)
            del message  # it may be a second copy of the inputs, kept while they wait in a queue
            request.check_against(model.info)
            call.limit_to(request.timeout)
            reply = await model.predict(call, request)
        if not request.wants_only_bytes:
            call.ticket.claim(BYTES_AS_TEXT * element_total(reply.outputs))
        answered = self._sampler.look_at(call, request, reply)
        response = await exchange.encode(request, reply)
        call.outcome = reply.outcome
        if answered:
            self._sampler.take(call, request, reply.info, answered)
        return response

    async def _lease(self, call: Call, name: str) -> AbstractContextManager[Servable]:
        # Requests that wait for a load count against their own model.
        if self.registry.must_load(name):
            call.model = name
            self.admission.assign(call.ticket, name)
        try:
            return await self.registry.lease(name, call.asked_version, call.headers)
        except (errors.NotFoundError, errors.UnauthenticatedError):
            # A transformer learns only now that the name is unknown or not allowed. It must not
            # become a metric label.
            call.model = ""
            raise

    def _record(self, call: Call) -> None:
        (status, message), seconds = call.outcome, monotonic() - call.started
        if self.settings.metrics:
            stages, scores = call.stage_seconds(), call.top_scores
            metrics.record(call.model, call.version, call.protocol, status, seconds, stages, scores)
        level = logging.ERROR if status == 500 else logging.DEBUG
        if log.isEnabledFor(level):
            about = {"request_id": call.id, "model": call.model, "protocol": call.protocol}
            outcome = {"version": call.version, "status": status, "seconds": round(seconds, 4)}
            log.log(level, message, extra=about | outcome)

    def live(self) -> bool:
        return self.registry.live() and not watchdog.has_hung()

    def ready(self, *, strict: bool = True) -> bool:
        """Without `strict`, a service that has been ready stays so while its predictor is down."""
        ready = self.registry.ready() and not watchdog.has_hung()
        self._was_ready |= ready
        return not self.draining and (ready if strict else self._was_ready)

    def server_metadata(self) -> dict[str, Any]:
        extensions = [*SERVER_METADATA["extensions"], *self.registry.extensions]
        return SERVER_METADATA | {"extensions": extensions}

    async def model_info(self, name: str, version: str, headers: Headers) -> ModelInfo:
        info = await self.registry.describe(name, version, headers)
        if info.pipeline and not info.members:
            return with_members(info, *await members_of(info, self.registry.for_pipelines, headers))
        return info

    async def model_ready(self, name: str, version: str, headers: Headers) -> bool:
        try:
            await self.registry.check_ready(name, version, headers)
        except errors.UnavailableError:
            return False
        except errors.NotFoundError:
            with suppress(errors.PixrelayError):  # scripts poll until a new version has loaded
                if version and (await self.model_info(name, "", headers)).traffic:
                    return False
            if self.keys.accept(headers):
                raise
            # Probes need no key, so don't reveal the other models' names.
            asked = f"{errors.quoted(name)}{version and f' with version {errors.quoted(version)}'}"
            raise errors.NotFoundError(f"no model named {asked}") from None
        except errors.UnauthenticatedError:  # the predictor wants a key, which a probe doesn't send
            pass
        return not self.draining

    async def index(self, headers: Headers, *, ready_only: bool) -> Index:
        """Triton's repository index."""
        if (index := await self.registry.index(headers)) is None:
            names = await self.registry.names(headers)
            ready = {name: await self.model_ready(name, "", headers) for name in names}
            index = [{"name": n, "state": READY if ready[n] else UNAVAILABLE} for n in names]
        return [entry for entry in index if entry["state"] == READY or not ready_only]

    async def close(self) -> None:
        await asyncio.gather(self.registry.close(), self._sampler.close())
        if self._tracing:
            await in_daemon_thread(self._tracing.close)


def _failed(call: Call, error: Exception) -> errors.PixrelayError:
    """The error to send. It is also recorded as the call's outcome, unless the caller has gone."""
    if isinstance(error, errors.PixrelayError):
        told = error
    elif call.timer.expired():
        told = errors.DeadlineError(
            f"no answer within {call.deadline - call.started:.3g} s "
            "(the caller's deadline, or --request-timeout)"
        )
    else:
        log.exception("a request failed unexpectedly", extra={"request_id": call.id})
        told = errors.ModelError(f"internal error; the log has it under request {call.id}")
    if not call.abandoned:
        call.outcome = told.http_status, str(told)
    return told


def _drop_frames(error: BaseException | None) -> None:
    """A traceback's frames keep the request's tensors alive until the next garbage collection."""
    while error:
        error.__traceback__, error = None, error.__context__
