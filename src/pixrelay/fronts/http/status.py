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
from pixrelay.fronts.http.model_states import model_states
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import openai
from pixrelay.protocol.metadata import model_config
from pixrelay.protocol.options import switch_of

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


async def _v1_models(http: Request) -> Response:
    """KServe and OpenAI share this path."""
    names = await plane_of(http).registry.names(authenticated(http))
    return json_response({"models": names, **openai.model_list(names)})


async def _v2_models(http: Request) -> Response:
    plane, headers = plane_of(http), authenticated(http)
    listing: dict[str, object] = {"models": await plane.registry.names(headers)}
    if switch_of(http.query_params, "states"):
        listing["states"] = await model_states(plane, headers)
    return json_response(listing)


async def _server_metadata(http: Request) -> Response:
    authenticated(http)
    return json_response(plane_of(http).server_metadata())


async def _info(http: Request) -> ModelInfo:
    return await plane_of(http).model_info(*model_path(http), authenticated(http))


async def _model_metadata(http: Request) -> Response:
    return json_response((await _info(http)).to_metadata())


async def _model_config(http: Request) -> Response:
    return json_response(model_config(await _info(http), plane_of(http).settings.max_images))


ROUTES = [
    Route("/v1/models", _v1_models),
    Route("/models", _v1_models),
    Route("/v1/models/{name}", _model_ready),
    *(Route(f"{model}/ready", _model_ready) for model in _V2_MODELS),
    *(Route(f"{model}/config", _model_config) for model in _V2_MODELS),
    *(Route(model, _model_metadata) for model in _V2_MODELS),
    Route("/v2/health/live", _live),
    Route("/v2/health/ready", _ready),
    Route("/v2/models", _v2_models),
    Route("/v2", _server_metadata),
    Route("/ping", _ping),
]
