"""ClearML Serving's route: a body with no envelope in, and a bare answer out."""

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import HookError, HookInputError, PixrelayError
from pixrelay.fronts.http.exchange import HttpExchange, error_response
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.servable import Servable


class ClearMl(HttpExchange):
    protocol = "serve"

    async def receive(self) -> tuple[str, str, bytes]:
        name, version, body = await super().receive()
        return name, version or self.http.query_params.get("version", ""), body

    async def decode(self, body: bytes, model: Servable) -> Request:
        query = self.options(model.info, "version")
        model.info.check_version(query.get("version", ""))
        return await model.read(self.call, Body(body, await self.parts(body)), query)

    async def encode(self, request: Request, reply: Reply) -> Response:
        return await self.bare(reply)

    def encode_error(self, error: PixrelayError) -> Response:
        """ClearML's clients read `detail`, and expect 422 when user code raises."""
        response = error_response(error, detail=str(error))
        if isinstance(error, HookError | HookInputError):
            response.status_code = 422
        return response


ROUTES = [
    Route(f"/serve/{model}", ClearMl, methods=["POST"])
    for model in ("{name}", "{name}/", "{name}/{version}")
]
