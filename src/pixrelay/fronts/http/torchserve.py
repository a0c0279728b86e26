"""TorchServe's inference route. A model that has no handler answers as on ClearML's."""

from typing import Any

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import PixrelayError
from pixrelay.fronts.http.exchange import HttpExchange, error_response, json_response
from pixrelay.protocol.handler import JSON
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.servable import Servable

_MEDIA_TYPES = {"json": JSON, "text": "text/plain", "bytes": "application/octet-stream"}
_ERROR_TYPES = {
    400: "BadRequestException",
    404: "ModelNotFoundException",
    503: "ServiceUnavailableException",
}


class TorchServe(HttpExchange):
    protocol = "torchserve"

    async def decode(self, body: bytes, model: Servable) -> Request:
        whole = Body(body, await self.parts(body), self.http.scope["query_string"])
        return await model.read(self.call, whole, self.options(model.info))

    async def encode(self, request: Request, reply: Reply) -> Response:
        if (own := reply.response) is None:
            return await self.bare(reply)
        if own.kind == "error":
            text = own.body.decode()
            return json_response({"error": text, **_error_fields(own.status, text)}, own.status)
        body = b"" if own.status in (204, 304) else own.body
        return Response(body, own.status, own.headers, _MEDIA_TYPES[own.kind])

    def encode_error(self, error: PixrelayError) -> Response:
        return error_response(error, **_error_fields(error.http_status, str(error)))


def _error_fields(status: int, message: str) -> dict[str, Any]:
    """The keys that TorchServe's clients read."""
    kind = _ERROR_TYPES.get(status, "InternalServerException")
    return {"code": status, "type": kind, "message": message}


ROUTES = [
    Route(f"/predictions/{model}", TorchServe, methods=["POST", "PUT"])
    for model in ("{name}", "{name}/", "{name}/{version}")
]
