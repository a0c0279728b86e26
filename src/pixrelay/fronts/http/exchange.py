"""What the HTTP routes share. An inference route is a subclass of `HttpExchange`."""

import math
from collections.abc import Generator
from typing import Any, ClassVar

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pixrelay.errors import OverloadedError, PixrelayError, UnauthenticatedError
from pixrelay.fronts.http.body import SENDER, Sender, read_body
from pixrelay.fronts.http.options import from_query
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import files, jsontext
from pixrelay.protocol.multipart import Part, is_multipart, multipart_parts
from pixrelay.protocol.options import Options
from pixrelay.protocol.request import Reply
from pixrelay.serving.data_plane import DataPlane, Exchange

_BYTES_A_JSON_VALUE = 24  # as --max-buffered-bytes counts it
# A hook's file may hold a caller's text, which a browser must not run.
_INERT = {"x-content-type-options": "nosniff", "content-security-policy": "sandbox"}


class HttpExchange(Exchange[bytes, Response]):
    """An ASGI app, made for one request: Starlette calls the class and awaits the instance."""

    protocol: ClassVar[str]  # its label in metrics and logs

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.http = HTTPConnection(scope)
        self.plane = plane_of(self.http)
        self.call = self.plane.open_call(self.protocol, headers_of(self.http))
        self._sender: Sender = scope["extensions"][SENDER]
        self._receive, self._send = receive, send

    def __await__(self) -> Generator[Any, None, None]:
        return self._serve().__await__()

    async def _serve(self) -> None:
        try:
            response = await self.plane.infer(self.call, self)
        except PixrelayError as error:
            response = self.encode_error(error)
        finally:
            self._sender.hung_up.remove_done_callback(self.call.abandon)
        response.raw_headers += [(k.encode(), v.encode()) for k, v in self.call.reply_headers()]
        await response(self.http.scope, self._receive, self._send)

    async def receive(self) -> tuple[str, str, bytes]:
        return *model_path(self.http), await self.body()

    async def body(self) -> bytes:
        """Reads the body and admits the request."""
        body = await read_body(self._receive, self._sender, self.call, self.plane.settings)
        # Two bytes of JSON can be a value, which costs far more once it is parsed.
        if len(text := self.text_of(body)) > LARGE_BINARY and jsontext.looks_like_json(text):
            self.call.ticket.claim(0, buffered=_BYTES_A_JSON_VALUE * jsontext.count(text, ","))
        if self.plane.admission.account.size < math.inf:
            self.call.ticket.claim_for_parsing(jsontext.parsed_size(text))
        self._sender.hung_up.add_done_callback(self.call.abandon)
        return body

    def text_of(self, body: bytes) -> bytes:
        """The part that may be parsed as JSON."""
        return body

    async def json(self, value: Any) -> Response:
        """Encodes off the event loop if it is large, judging by the first item at each level."""
        size, item = 1, value
        while isinstance(item, list | dict) and item:
            size *= len(item)
            item = next(iter(item.values() if isinstance(item, dict) else item))
        heavy = size * getattr(item, "size", 1) > MANY_NUMBERS
        return await offload_if(heavy, json_response, value)

    async def file(self, answer: Any, info: ModelInfo, *, unasked: bool) -> Response | None:
        """The answer as a file if `Accept` names its type first, else None.

        With `unasked`, a hook's file is returned whatever `Accept` says.
        """
        is_mask = info.task == "segmentation" and files.is_mask(answer)
        if not (is_mask or files.is_file(answer)):
            return None
        accepted = _media_type(self.call.headers.get("accept", ""))
        if is_mask and accepted != "image/png":
            return None
        file = await offload_if(len(answer) > LARGE_TEXT, files.file_in, answer)
        if file and (unasked or accepted == _media_type(file.content_type)):
            return Response(file.body, headers={"content-type": file.content_type, **_INERT})
        return None

    async def bare(self, reply: Reply) -> Response:
        """The one answer, with no envelope."""
        answer = reply.answers[0]
        return await self.file(answer, reply.info, unasked=True) or await self.json(answer)

    def encode_error(self, error: PixrelayError) -> Response:
        return error_response(error)

    def options(self, info: ModelInfo, *of_route: str) -> Options:
        """Those of the query. `of_route` names any that the route itself reads."""
        if not self.http.scope["query_string"]:
            return {}
        return from_query(self.http.query_params, info, of_route)

    async def parts(self, body: bytes) -> list[Part] | None:
        """None if the body is no multipart upload."""
        content_type = self.call.headers.get("content-type", "")
        if not is_multipart(body, content_type):
            return None
        most = self.plane.settings.max_images
        parts = await offload_if(len(body) > LARGE_TEXT, multipart_parts, body, content_type, most)
        self.call.ticket.claim_for_parsing(sum(jsontext.parsed_size(part.data) for part in parts))
        return parts


def _media_type(header: str) -> str:
    return header.partition(",")[0].partition(";")[0].strip().lower()


def plane_of(http: HTTPConnection) -> DataPlane:
    plane: DataPlane = http.scope["plane"]
    return plane


def headers_of(http: HTTPConnection) -> dict[str, str]:
    return {name.decode(): text.decode(errors="replace") for name, text in http.scope["headers"]}


def authenticated(http: HTTPConnection) -> dict[str, str]:
    """Checks the API key, and returns the request's headers."""
    plane_of(http).keys.check(headers := headers_of(http))
    return headers


def model_path(http: HTTPConnection) -> tuple[str, str]:
    return http.path_params["name"], http.path_params.get("version", "")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(jsontext.dumps(value), status, media_type="application/json")


def error_response(error: PixrelayError, /, **fields: object) -> Response:
    """`fields` go beside `error` or replace it, for the clients of other servers."""
    response = json_response({"error": str(error), **fields}, error.http_status)
    response.headers.update(error.reply_headers())
    if isinstance(error, OverloadedError):
        response.headers["retry-after"] = "1"
    elif isinstance(error, UnauthenticatedError):
        response.headers["www-authenticate"] = "Bearer"
    return response
