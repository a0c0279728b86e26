"""KServe's v1 routes."""

import pybase64
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.contract import TensorSpec
from pixrelay.offload import LARGE_TEXT, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.headers import FINGERPRINT
from pixrelay.server.backend import Model
from pixrelay.server.handler_model import HandlerModel
from pixrelay.server.http.body import uploaded_files
from pixrelay.server.http.exchange import (
    Exchange,
    Inference,
    authenticated,
    headers_of,
    json_response,
    model_path,
    service_of,
)
from pixrelay.server.http.torchserve_routes import predict_instances
from pixrelay.server.pipeline import payload_input
from pixrelay.tensors import Tensors, bytes_tensor


async def _predict(exchange: Exchange, model: Model) -> Response:
    service, call, top_k = exchange.service, exchange.call, exchange.top_k
    if isinstance(model, HandlerModel) and _has_handler_rows(exchange):
        return await predict_instances(exchange, model)
    with call.stage("parse"):
        inputs = await _inputs(exchange, model.info.inputs)
    exchange.keep_only(inputs, model)
    # A transformer wants the model's rows, and makes the answers itself.
    if payload_input(inputs, model.info) is None or FINGERPRINT in call.headers:
        outputs = await service.outputs(call, model, inputs, "instances")
        return await exchange.reply({"predictions": v1.rows_of(outputs)})
    if exchange.query("crops") == "true":
        call.crops = {}
    reply = {"predictions": await service.pipeline.answers(call, model, inputs, top_k)}
    if call.crops is not None:
        # Hooks take images one by one, so that several leave one crop, of no known image.
        crops = sorted(call.crops.items()) if len(call.crops) == len(reply["predictions"]) else []
        reply["crops"] = [pybase64.b64encode_as_string(png) for _, png in crops]
    return await exchange.reply(reply)


def _has_handler_rows(exchange: Exchange) -> bool:
    """Unless a hook comes before the handler, or a transformer has made the rows already."""
    direct = not exchange.service.settings.preprocess and FINGERPRINT not in exchange.call.headers
    return direct and jsontext.looks_like_json(exchange.body)


async def _inputs(exchange: Exchange, specs: tuple[TensorSpec, ...]) -> Tensors:
    body = exchange.body
    if jsontext.looks_like_json(body):
        heavy = len(body) > LARGE_TEXT
        return await offload_if(heavy, v1.read_request, body, specs)
    parts = await exchange.parts()
    return {"input-0": bytes_tensor(uploaded_files(parts) if parts else [body])}


async def list_models(request: Request) -> Response:
    return json_response(
        {"models": await service_of(request).backend.names(authenticated(request))}
    )


async def model_ready(request: Request) -> Response:
    name, version = model_path(request)
    ready = await service_of(request).model_ready(name, version, headers_of(request))
    return json_response({"name": name, "ready": ready}, 200 if ready else 503)


ROUTES = [
    Route("/v1/models/{name}:predict", Inference("v1", _predict), methods=["POST"]),
    Route(
        "/v1/models/{name}/versions/{version}:predict", Inference("v1", _predict), methods=["POST"]
    ),
    Route("/v1/models", list_models),
    Route("/v1/models/{name}", model_ready),
]
