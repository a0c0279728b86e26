"""Health and metadata, in every dialect."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.fronts.http.exchange import (
    authenticated,
    headers_of,
    json_response,
    model_path,
    plane_of,
)
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.metadata import SERVER_METADATA, model_config

_V2_MODELS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


def _probe(healthy: bool, **fields: object) -> Response:
    return json_response(fields, 200 if healthy else 503)


async def _live(http: Request) -> Response:
    return _probe(live := plane_of(http).live(), live=live)


async def _ready(http: Request) -> Response:
    ready = plane_of(http).ready(strict=http.query_params.get("strict") != "false")
    return _probe(ready, ready=ready)


async def _ping(http: Request) -> Response:
    return _probe(ready := plane_of(http).ready(), status="Healthy" if ready else "Unhealthy")


async def _model_ready(http: Request) -> Response:
    name, version = model_path(http)
    ready = await plane_of(http).model_ready(name, version, headers_of(http))
    return _probe(ready, name=name, ready=ready)


async def _models(http: Request) -> Response:
    return json_response({"models": await plane_of(http).registry.names(authenticated(http))})


async def _server_metadata(http: Request) -> Response:
    authenticated(http)
    return json_response(SERVER_METADATA)


async def _info(http: Request) -> ModelInfo:
    return await plane_of(http).model_info(*model_path(http), authenticated(http))


async def _model_metadata(http: Request) -> Response:
    return json_response((await _info(http)).to_metadata())


async def _model_config(http: Request) -> Response:
    return json_response(model_config(await _info(http), plane_of(http).settings.max_images))


ROUTES = [
    Route("/v1/models", _models),
    Route("/v1/models/{name}", _model_ready),
    *(Route(f"{model}/ready", _model_ready) for model in _V2_MODELS),
    *(Route(f"{model}/config", _model_config) for model in _V2_MODELS),
    *(Route(model, _model_metadata) for model in _V2_MODELS),
    Route("/v2/health/live", _live),
    Route("/v2/health/ready", _ready),
    Route("/v2/models", _models),
    Route("/v2", _server_metadata),
    Route("/ping", _ping),
]
