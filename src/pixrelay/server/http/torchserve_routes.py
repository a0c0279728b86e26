"""TorchServe's routes, and the rows that its handlers get from an HTTP request."""

import re
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import BadInputError, LimitError, PixrelayError, quoted
from pixrelay.imaging.payload import decode_base64, unwrap_base64
from pixrelay.offload import LARGE_TEXT, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.handler import JSON, Field, HandlerReply, HandlerRequest
from pixrelay.server.backend import Model
from pixrelay.server.handler_model import HandlerModel
from pixrelay.server.http import clearml_routes
from pixrelay.server.http.exchange import (
    Exchange,
    Inference,
    error_response,
    json_response,
    service_of,
)

_FORM = "application/x-www-form-urlencoded"
_FORM_START = re.compile(rb"[\w.%+\[\]-]{1,59}=")
_MOST_FIELDS = 1000
_MEDIA_TYPES = {"json": JSON, "text": "text/plain", "bytes": "application/octet-stream"}
_ERROR_TYPES = {
    400: "BadRequestException",
    404: "ModelNotFoundException",
    503: "ServiceUnavailableException",
}


class _RefusedError(PixrelayError):
    """A handler's own failure, raised so that metrics and logs count it as one."""

    def __init__(self, response: Response) -> None:
        super().__init__(f"the handler set status {response.status_code}")
        self.http_status = response.status_code  # type: ignore[misc]
        self.response = response


async def _predict(exchange: Exchange, model: Model) -> Response:
    if not isinstance(model, HandlerModel) or exchange.service.settings.preprocess:
        return await clearml_routes.answer_one(exchange, model)
    call = exchange.call
    with call.stage("parse"):
        fields = [*_form_fields(exchange.request.scope["query_string"]), *await _fields(exchange)]
    (reply,) = await model.ask(call, [HandlerRequest(fields, call.headers, call.id, native=True)])
    response = _response(reply)
    if reply.status >= 400:
        raise _RefusedError(response)
    return response


async def _fields(exchange: Exchange) -> list[Field]:
    body = exchange.body
    if parts := await exchange.parts():
        return [
            Field(part.name or "data", part.data, _bare(part.content_type) if part.is_file else "")
            for part in parts
        ]
    content_type = _bare(exchange.call.headers.get("content-type", ""))
    if content_type == _FORM:  # also curl's default, whatever it sends
        if _FORM_START.match(body):
            return await offload_if(len(body) > LARGE_TEXT, _form_fields, body)
        content_type = JSON if jsontext.looks_like_json(body) else ""
    return [Field("body", body, content_type)]


def _bare(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _form_fields(text: bytes) -> list[Field]:
    if text.count(b"&") >= _MOST_FIELDS:
        raise LimitError(f"a form with more than the fixed limit of {_MOST_FIELDS} fields")
    # Latin-1 keeps every byte.
    pairs = parse_qsl(text.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [
        Field(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1"))
        for name, value in pairs
    ]


def _response(reply: HandlerReply) -> Response:
    if reply.kind == "error":
        text = reply.body.decode()
        return json_response({"error": text, **_error_fields(reply.status, text)}, reply.status)
    body = b"" if reply.status in (204, 304) else reply.body
    return Response(body, reply.status, reply.headers, _MEDIA_TYPES[reply.kind])


def _error(error: PixrelayError) -> Response:
    if isinstance(error, _RefusedError):
        return error.response
    return error_response(error, **_error_fields(error.http_status, str(error)))


def _error_fields(status: int, message: str) -> dict[str, Any]:
    """The keys that TorchServe's clients read."""
    kind = _ERROR_TYPES.get(status, "InternalServerException")
    return {"code": status, "type": kind, "message": message}


async def predict_instances(exchange: Exchange, model: HandlerModel) -> Response:
    """The v1 route with a JSON body: each instance is a row, with all its keys."""

    def rows() -> list[list[Field]]:
        document = jsontext.plain(exchange.body)
        instances = document.get("instances") if isinstance(document, dict) else None
        if not isinstance(instances, list) or not instances:
            raise BadInputError(f'expected {{"instances": [...]}}, got {quoted(document)}')
        model.check_count(len(instances))
        return [_instance_fields(instance) for instance in instances]

    with exchange.call.stage("parse"):
        fields = await offload_if(len(exchange.body) > LARGE_TEXT, rows)
    results = await model.results(exchange.call, fields)
    return await exchange.reply({"predictions": v1.rows_of({"output-0": results})})


def _instance_fields(instance: Any) -> list[Field]:
    if not isinstance(instance, dict) or "b64" in instance:
        return [_field("body", instance)]
    fields = [_field(name, value) for name, value in instance.items()]
    if instance.keys() & {"data", "body"}:
        return fields
    # Most handlers look under those two names only.
    files = [field.data for field in fields if field.content_type != JSON]
    return [*fields, Field("body", files[0]) if len(files) == 1 else _field("body", instance)]


def _field(name: str, value: Any) -> Field:
    if isinstance(value, dict) and isinstance(value.get("b64"), str):
        return Field(name, decode_base64(value["b64"].encode()))
    if isinstance(value, str) and (file := unwrap_base64(text := value.encode())) is not text:
        return Field(name, file)
    return Field(name, jsontext.dumps(value), JSON)


async def _ping(request: Request) -> Response:
    service = service_of(request)
    healthy = service.ready() and service.backend.live()
    return json_response({"status": "Healthy" if healthy else "Unhealthy"}, 200 if healthy else 503)


ROUTES = [
    *(
        Route(path, Inference("torchserve", _predict, _error), methods=["POST", "PUT"])
        for path in ("/predictions/{name}", "/predictions/{name}/", "/predictions/{name}/{version}")
    ),
    Route("/ping", _ping),
]
