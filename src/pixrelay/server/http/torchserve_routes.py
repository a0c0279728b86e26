"""TorchServe's routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.server.http.clearml_routes import answer_one
from pixrelay.server.http.exchange import inference, json_response, service_of


async def _ping(request: Request) -> Response:
    service = service_of(request)
    healthy = service.ready() and service.backend.live()
    return json_response({"status": "Healthy" if healthy else "Unhealthy"}, 200 if healthy else 503)


ROUTES = [
    *(
        Route(path, inference("torchserve", answer_one), methods=["POST", "PUT"])
        for path in ("/predictions/{name}", "/predictions/{name}/{version}")
    ),
    Route("/ping", _ping),
]
