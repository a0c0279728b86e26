"""The Open Inference Protocol's routes, with Triton's extensions."""

import math
import zlib

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.imaging.payload import media_type
from pixrelay.model_info import ModelInfo
from pixrelay.offload import LARGE_BINARY, LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v2
from pixrelay.protocol.headers import JSON_LENGTH
from pixrelay.protocol.metadata import SERVER_METADATA, model_config
from pixrelay.protocol.request import InferRequest
from pixrelay.server.backend import Model
from pixrelay.server.http.body import uploaded_files
from pixrelay.server.http.exchange import (
    Exchange,
    Inference,
    authenticated,
    json_response,
    model_path,
    service_of,
)
from pixrelay.server.http.v1_routes import list_models, model_ready
from pixrelay.server.service import response_head
from pixrelay.tensors import DTYPES, bytes_tensor, element_total

_WINDOW_BITS = {"gzip": zlib.MAX_WBITS + 16, "deflate": zlib.MAX_WBITS}


async def _infer(exchange: Exchange, model: Model) -> Response:
    call = exchange.call
    with call.stage("parse"):
        request = await _request(exchange, model.info)
    if JSON_LENGTH not in call.headers:  # binary tensors lie in the body itself
        exchange.keep_only(request.inputs, model)
    outputs = await exchange.service.infer(call, model, request)
    head = response_head(call, model, model_path(exchange.request)[1], request)
    heavy = element_total(outputs) > (LARGE_BINARY if request.binary else MANY_NUMBERS)
    body, json_length = await offload_if(heavy, v2.encode_response, head, outputs, request)
    headers = {"content-type": "application/json"}
    if json_length is not None:
        headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(json_length)}
    # Most libraries offer several codings unasked. One alone is a client that means it.
    if (coding := call.headers.get("accept-encoding", "").lower()) in _WINDOW_BITS:
        body = await offload_if(
            len(body) > MANY_NUMBERS, zlib.compress, body, 1, _WINDOW_BITS[coding]
        )
        headers["content-encoding"] = coding
    return Response(body, headers=headers)


async def _request(exchange: Exchange, info: ModelInfo) -> InferRequest:
    body, json_length = exchange.body, exchange.call.headers.get(JSON_LENGTH)
    if json_length == "0":
        if (info.hooked or media_type(body)) and not _is_one_row(body, info):
            return InferRequest({"image": bytes_tensor([body])}, binary=True)
        return v2.decode_raw_request(body, info.inputs)
    if json_length is None:
        if parts := await exchange.parts():
            return InferRequest({"image": bytes_tensor(uploaded_files(parts))})
        if body and not jsontext.looks_like_json(body) and (info.recipe or media_type(body)):
            return InferRequest({"image": bytes_tensor([body])})
    small_json = json_length is not None and len(json_length) < 5
    heavy = len(body) > (LARGE_BINARY if small_json else LARGE_TEXT)
    return await offload_if(heavy, v2.decode_request, body, json_length)


def _is_one_row(body: bytes, info: ModelInfo) -> bool:
    """A tensor's first bytes may happen to be an image's signature."""
    return any(
        len(body) == abs(math.prod(spec.shape)) * DTYPES[spec.dtype].itemsize
        for spec in info.inputs
    )


async def _live(request: Request) -> Response:
    live = service_of(request).backend.live()
    return json_response({"live": live}, 200 if live else 503)


async def _ready(request: Request) -> Response:
    ready = service_of(request).ready(strict=request.query_params.get("strict") != "false")
    return json_response({"ready": ready}, 200 if ready else 503)


async def _server_metadata(request: Request) -> Response:
    authenticated(request)
    return json_response(SERVER_METADATA)


async def _info(request: Request) -> ModelInfo:
    return (await service_of(request).model(*model_path(request), authenticated(request))).info


async def _model_metadata(request: Request) -> Response:
    return json_response((await _info(request)).to_metadata())


async def _model_config(request: Request) -> Response:
    return json_response(
        model_config(await _info(request), service_of(request).settings.max_images)
    )


async def _index(request: Request) -> Response:
    return json_response(await service_of(request).index(authenticated(request), ready_only=False))


ROUTES = [
    *(
        route
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        for route in (
            Route(f"{model}/infer", Inference("v2", _infer), methods=["POST"]),
            Route(f"{model}/ready", model_ready),
            Route(f"{model}/config", _model_config),
            Route(model, _model_metadata),
        )
    ),
    Route("/v2/health/live", _live),
    Route("/v2/health/ready", _ready),
    Route("/v2/models", list_models),
    Route("/v2", _server_metadata),
    Route("/v2/repository/index", _index, methods=["POST"]),
]
