"""What every HTTP route shares: headers in, JSON and errors out, and the inference envelope."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pixrelay.errors import (
    BadInputError,
    HookError,
    OverloadedError,
    PixrelayError,
    UnauthenticatedError,
    first_line,
    quoted,
)
from pixrelay.offload import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext
from pixrelay.server.backend import Model
from pixrelay.server.call import Call
from pixrelay.server.http.body import SENDER, Part, Sender, is_multipart, multipart_parts, read_body
from pixrelay.server.service import Service
from pixrelay.tensors import Tensors, byte_total

DEFAULT_TOP_K = 5


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def headers_of(request: Request) -> dict[str, str]:
    return {name.decode(): text.decode(errors="replace") for name, text in request.scope["headers"]}


def authenticated(request: Request) -> dict[str, str]:
    """The headers of a request that has shown its key."""
    headers = headers_of(request)
    service_of(request).gate.authenticate(headers)
    return headers


def model_path(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(jsontext.dumps(value), status, media_type="application/json")


def error_response(error: PixrelayError, **fields: object) -> Response:
    """`fields` go beside `error`, for the clients of other servers."""
    response = json_response({"error": str(error), **fields}, error.http_status)
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = "1"
    elif isinstance(error, UnauthenticatedError):
        response.headers["www-authenticate"] = "Bearer"
    return response


@dataclass(slots=True)
class Exchange:
    """An admitted inference request, with its body read."""

    service: Service
    request: Request
    call: Call
    body: bytes

    @property
    def top_k(self) -> int:
        text = self.query("top_k")
        if text is None:
            return DEFAULT_TOP_K
        if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
            raise BadInputError(f"top_k: expected a whole number from 1, got {quoted(text)}")
        return int(text)

    def query(self, name: str) -> str | None:
        return self.request.query_params.get(name) if self.request.scope["query_string"] else None

    async def parts(self) -> list[Part] | None:
        """None if the body is no multipart upload."""
        content_type = self.call.headers.get("content-type", "")
        if not is_multipart(self.body, content_type):
            return None
        most = self.service.settings.max_images
        heavy = len(self.body) > LARGE_TEXT
        return await offload_if(heavy, multipart_parts, self.body, content_type, most)

    def keep_only(self, inputs: Tensors, model: Model) -> None:
        """Numbers as JSON take several times their tensors' room, which the queue can use."""
        is_large_text = len(self.body) > LARGE_TEXT and jsontext.looks_like_json(self.body)
        if (
            is_large_text
            and not model.replaceable
            and all(a.dtype != object for a in inputs.values())
        ):
            self.body = b""
            self.service.gate.hold_at_most(self.call, byte_total(inputs))

    async def reply(self, value: Any) -> Response:
        try:
            return await offload_if(_is_large(value), json_response, value)
        except TypeError as error:  # only a hook can return what JSON can't hold
            raise HookError(
                f"the hook's result is not JSON: {first_line(error.__cause__ or error)}"
            ) from None


def _is_large(value: Any) -> bool:
    """A guess from the first item at each level, since rows are alike."""
    size = 1
    while isinstance(value, (list, dict)) and value:
        size *= len(value)
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return bool(size * getattr(value, "size", 1) > MANY_NUMBERS)


@dataclass(frozen=True)
class Inference:
    """An ASGI endpoint that admits a request, reads it, and has `handle` answer it."""

    protocol: str
    handle: Callable[[Exchange, Model], Awaitable[Response]]
    on_error: Callable[[PixrelayError], Response] = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)
        call = service.open_call(self.protocol, headers_of(request))
        try:
            response = await service.attend(call, partial(self._answer, service, request, call))
        except PixrelayError as error:
            response = self.on_error(error)
        response.raw_headers += [(k.encode(), v.encode()) for k, v in call.reply_headers().items()]
        await response(scope, receive, send)

    async def _answer(self, service: Service, request: Request, call: Call) -> Response:
        sender: Sender = request.scope["extensions"][SENDER]
        body = await read_body(request.receive, sender, call, service.gate, service.settings)
        service.gate.hold_for_parsing(call, body)
        handle = partial(self.handle, Exchange(service, request, call, body))
        del body  # the exchange may drop it early
        sender.hung_up.add_done_callback(call.abandon)
        try:
            return await service.with_model(call, *model_path(request), handle)
        finally:
            sender.hung_up.remove_done_callback(call.abandon)
