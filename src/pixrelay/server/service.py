"""The one data plane behind the HTTP and gRPC fronts."""

import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from pixrelay.errors import (
    BadInputError,
    DeadlineError,
    ModelError,
    OverloadedError,
    PixrelayError,
    StaleModelError,
    StartupError,
    UnauthenticatedError,
    UnavailableError,
    quoted,
)
from pixrelay.offload import MANY_NUMBERS, offload_if
from pixrelay.protocol import handler, jsontext
from pixrelay.protocol.classification import triton_classes
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT
from pixrelay.protocol.request import InferRequest
from pixrelay.server import metrics
from pixrelay.server.backend import Backend, Headers, Model
from pixrelay.server.call import Call
from pixrelay.server.gate import Gate
from pixrelay.server.handler_model import HandlerModel
from pixrelay.server.hooked_pipeline import HookedPipeline
from pixrelay.server.hooks import Hooks
from pixrelay.server.pipeline import Pipeline, payload_input
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Tensors, bytes_tensor
from pixrelay.user_code import in_daemon_thread

if TYPE_CHECKING:
    from pixrelay.server.tracing import Tracing

T = TypeVar("T")
log = logging.getLogger(__name__)

_ABANDONED = 499  # nginx's status for a caller that hung up; it is counted, never sent
_MOST_RESTARTS = 12  # old and new pods may alternate behind one address


class Service:
    def __init__(self, name: str, settings: ServerSettings, backend: Backend) -> None:
        self.name = name
        self.settings = settings
        self.backend = backend
        self.gate = Gate(settings)
        self.pipeline = Pipeline(settings, self.gate)
        self.draining = False
        self._hooks: Hooks | None = None
        self._hooks_loaded = settings.preprocess is None
        self._was_ready = False
        self._tracing = _tracing(name, settings.otlp_endpoint) if settings.otlp_endpoint else None

    async def start(self) -> None:
        if path := self.settings.preprocess:
            self._hooks = await in_daemon_thread(Hooks, path, self.backend.model_path)
            self.pipeline = HookedPipeline(self.settings, self.gate, self._hooks)
            self._hooks_loaded = True
        await self.backend.start(self._hooks)

    async def close(self) -> None:
        await self.backend.close()
        for part in (self._hooks, self._tracing):
            if part:
                await in_daemon_thread(part.close)

    def ready(self, *, strict: bool = True) -> bool:
        """Without `strict`, a service that has been ready stays so while its predictor is away."""
        ready = self.backend.ready()
        self._was_ready |= ready
        return not self.draining and (ready if strict else self._was_ready)

    async def model(self, name: str, version: str, headers: Headers) -> Model:
        if not self._hooks_loaded:
            raise UnavailableError("the Preprocess class is still loading")
        return await self.backend.model(name, version, headers)

    async def model_ready(self, name: str, version: str, headers: Headers) -> bool:
        try:
            await self.model(name, version, headers)
        except UnavailableError:
            return False
        except UnauthenticatedError:  # the predictor's; probes carry no key
            pass
        return not self.draining

    async def index(self, headers: Headers, *, ready_only: bool) -> list[dict[str, str]]:
        """Triton's repository index."""
        names = await self.backend.names(headers)
        ready = {name: await self.model_ready(name, "", headers) for name in names}
        return [
            {"name": name, "state": "READY" if ready[name] else "UNAVAILABLE"}
            for name in names
            if ready[name] or not ready_only
        ]

    def open_call(self, protocol: str, headers: dict[str, str]) -> Call:
        return Call(protocol, headers, self.settings.request_timeout)

    async def attend(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        """Run an inference request: admitted, within its deadline, counted, and failing cleanly."""
        try:
            return await self._counted(call, work)
        except PixrelayError as error:
            _drop_frames(error)
            if isinstance(error, OverloadedError):
                await self.gate.pace_refusal()
            raise

    async def _counted(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        span = self._tracing.begin(call) if self._tracing else None
        status, message = _ABANDONED, "the caller hung up"
        try:
            result = await self._within_bounds(call, work)
        except PixrelayError as error:
            if not call.abandoned:
                status, message = error.http_status, str(error)
            raise
        else:
            status, message = 200, "answered"
            return result
        finally:
            self.gate.release(call)
            self._record(call, status, message)
            if self._tracing and span:
                self._tracing.end(span, call, status)

    async def _within_bounds(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        self.gate.authenticate(call.headers)
        self.gate.check_room()
        try:
            async with call.timer:
                call.limit_to_header()
                return await work()
        except PixrelayError:
            raise
        except Exception:
            if call.timer.expired():
                raise DeadlineError(
                    f"no answer within {call.deadline - call.started:.3g} s "
                    "(the caller's deadline, or --request-timeout)"
                ) from None
            log.exception("a request failed unexpectedly", extra={"request_id": call.id})
            raise ModelError(f"internal error; the log has it under request {call.id}") from None

    def _record(self, call: Call, status: int, message: str) -> None:
        seconds = monotonic() - call.started
        if self.settings.metrics:
            metrics.record(call, status, seconds)
        level = logging.ERROR if status == 500 else logging.DEBUG
        if log.isEnabledFor(level):
            about = {"request_id": call.id, "model": call.model, "protocol": call.protocol}
            log.log(level, message, extra={**about, "status": status, "seconds": round(seconds, 4)})

    async def with_model(
        self, call: Call, name: str, version: str, work: Callable[[Model], Awaitable[T]]
    ) -> T:
        """Run `work`, from its start again if the predictor's model changes under it."""
        for _ in range(_MOST_RESTARTS):
            model = await self.model(name, version, call.headers)
            call.model = model.info.name
            if call.headers.get(FINGERPRINT, model.info.fingerprint) != model.info.fingerprint:
                raise StaleModelError(
                    "the request was prepared for another model; read its metadata"
                )
            model.check_room()
            if model.info.platform == handler.PLATFORM:
                model = HandlerModel(model, self.settings)
            try:
                return await work(model)
            except StaleModelError:
                call.headers.pop(ANSWERS, None)  # the pipeline asked them of a model that has gone
        raise UnavailableError("the predictor's model is being replaced; retry soon")

    async def outputs(self, call: Call, model: Model, inputs: Tensors, label: str) -> Tensors:
        """The model's tensors; or for a transformer that asks, the answers in one tensor."""
        top_k = call.answers_wanted
        if not (top_k.isascii() and top_k.isdecimal() and payload_input(inputs, model.info)):
            return await self.pipeline.outputs(call, model, inputs, label)
        answers = await self.pipeline.answers(call, model, inputs, int(top_k[:9]) or 1)
        return {"answers": bytes_tensor(map(jsontext.dumps, answers))}

    async def infer(self, call: Call, model: Model, request: InferRequest) -> Tensors:
        """The outputs that a v2 request asked for, in the form that it asked for."""
        call.limit_to(request.timeout)
        known = [spec.name for spec in model.info.outputs]
        _check_output_names(request, known or list(request.outputs))
        label = payload_input(request.inputs, model.info) or ""
        outputs = await self.outputs(call, model, request.inputs, label[:60])
        if not request.outputs:
            return outputs
        _check_output_names(request, list(outputs))
        chosen = {name: outputs[name] for name in request.outputs}
        for name, wanted in request.outputs.items():
            if wanted.classes:
                labels = model.info.labels if name == next(iter(outputs)) else None
                heavy = chosen[name].size > MANY_NUMBERS
                chosen[name] = await offload_if(
                    heavy, triton_classes, chosen[name], labels, wanted.classes
                )
        return chosen


def response_head(call: Call, model: Model, version: str, request: InferRequest) -> dict[str, str]:
    return {
        "model_name": model.info.name,
        "model_version": version or next(reversed(model.info.versions), ""),
        "id": request.id or call.id,
    }


def _drop_frames(error: BaseException | None) -> None:
    """They hold the request's tensors, in cycles that would last until the next collection."""
    while error:
        error.__traceback__, error = None, error.__context__


def _check_output_names(request: InferRequest, names: list[str]) -> None:
    for name in request.outputs:
        if name not in names:
            raise BadInputError(f"no output named {quoted(name)}; the model has {names}")


def _tracing(service: str, endpoint: str) -> "Tracing":
    try:
        from pixrelay.server.tracing import Tracing
    except ModuleNotFoundError:
        raise StartupError(
            "--otlp-endpoint needs the tracing extra; in a clone, run: pip install '.[tracing]'"
        ) from None
    return Tracing(service, endpoint)
