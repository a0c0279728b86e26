"""The OpenAPI document, made for each request from the models that the caller may see."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from pixrelay import __version__
from pixrelay.errors import PixrelayError, UnauthenticatedError
from pixrelay.fronts.http.openapi_bodies import Bodies
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import API_KEY, Headers
from pixrelay.protocol.schema import Json, query_parameter, record
from pixrelay.serving.data_plane import DataPlane

_ABOUT = (
    "KServe's v1 protocol, the Open Inference Protocol (v2), and the routes of ClearML Serving "
    "and TorchServe. The v2 calls are also served over gRPC, on a port of their own."
)
_NOT_READY = "A model is not ready. Reload once it is, to see its contract and examples."
_ERRORS = {
    "400": "Bad input.",
    "401": "No API key, or a wrong one.",
    "404": "Unknown model or version.",
    "413": "Over a limit.",
    "429": "The server is full; retry after `Retry-After` seconds.",
    "500": "The model failed, or its output broke its contract.",
    "503": "The model is loading, or the predictor can't be reached.",
    "504": "The deadline passed.",
}
_SERVER_ROUTES = {  # summary, and whether it needs the key
    "/v1/models": ("The models' names", True),
    "/v2": ("The server's name, version and extensions", True),
    "/v2/health/live": ("Liveness", False),
    "/v2/health/ready": ("Readiness", False),
    "/ping": ("Readiness, as TorchServe states it", False),
    "/metrics": ("Prometheus metrics", False),
}
_CROPS = query_parameter("crops", "Adds `crops`: each image as the model saw it, in PNG.", False)
_MODEL = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}


async def document(plane: DataPlane, headers: Headers) -> Json:
    """Never fails: models that can't be described are covered by routes with `{model}`."""
    models: list[ModelInfo] = []
    needs_key, note = bool(plane.keys.now()), ""
    try:
        plane.keys.check(headers)
        for name in await plane.registry.names(headers):
            models.append(await plane.model_info(name, "", headers))
    except UnauthenticatedError:  # it may be the predictor's
        needs_key, note = True, "Authorize with the API key to see the models and their examples."
    except PixrelayError:
        note = _NOT_READY
    paths = {path: item for info in models for path, item in _model_paths(info).items()}
    if not (models or note):
        note = _NOT_READY
    if note:
        paths |= _model_paths(None)
    paths |= {path: _get("server", *about) for path, about in _SERVER_ROUTES.items()}
    security: list[Json] = [{"key": []}] if needs_key or API_KEY in headers else []
    scheme = {"type": "apiKey", "in": "header", "name": "X-API-Key"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "pixrelay", "version": __version__, "description": f"{_ABOUT}\n\n{note}"},
        "servers": [{"url": "."}],  # beside this document, under whatever prefix
        "security": security,
        "paths": paths,
        "components": {
            **({"securitySchemes": {"key": scheme}} if security else {}),
            "schemas": {"Error": record(error={"type": "string"})},
        },
    }


def _model_paths(info: ModelInfo | None) -> Json:
    tag, name = (info.name, quote(info.name, safe="")) if info else ("any model", "{model}")
    bodies = Bodies(info or ModelInfo(tag, task="classification", hooked=True))
    contract = _contract(info, bodies.note) if info else ""
    crops = [_CROPS] if info and info.recipe else []

    def post(summary: str, request: Json, reply: Json, query: Sequence[Json] = ()) -> Json:
        error = {"$ref": "#/components/schemas/Error"}
        operation = {
            "tags": [tag],
            "summary": summary,
            "description": contract,
            "parameters": query,
            "requestBody": {"required": True, "content": request},
            "responses": {
                "200": _reply("The answer.", reply),
                **{status: _reply(meaning, error) for status, meaning in _ERRORS.items()},
            },
        }
        return {"post": operation}

    bare = (bodies.bare_request(), bodies.bare_reply(), bodies.options)
    paths = {
        f"/v1/models/{name}:predict": post(
            "Predict, by KServe v1", bodies.v1_request(), bodies.v1_reply(), bodies.options + crops
        ),
        f"/v2/models/{name}/infer": post(
            "Infer, by the Open Inference Protocol",
            bodies.v2_request(),
            bodies.v2_reply(),
            bodies.options,
        ),
        f"/serve/{name}": post("One file or a bare array, by ClearML Serving's route", *bare),
        f"/predictions/{name}": post("The same, by TorchServe's route", *bare),
        f"/v2/models/{name}": _get(tag, "Inputs, outputs, recipe and labels", True),
        f"/v2/models/{name}/config": _get(tag, "Triton's model configuration", True),
        f"/v2/models/{name}/ready": _get(tag, "Whether the model is ready", False),
        f"/v1/models/{name}": _get(tag, "The same, by KServe v1", False),
    }
    any_model = {} if info else {"parameters": [_MODEL]}
    return {path: item | any_model for path, item in paths.items()}


def _get(tag: str, summary: str, needs_key: bool) -> Json:
    operation = {"tags": [tag], "summary": summary, "responses": {"200": {"description": "OK"}}}
    return {"get": operation if needs_key else operation | {"security": []}}


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _contract(info: ModelInfo, note: str) -> str:
    """In Markdown."""
    lines = [
        f"- {role} {_plain(spec.name)}: `{spec}`"
        + ("" if spec.enforce_dtype else ", dtype not enforced")
        + ("" if spec.enforce_shape else ", shape not enforced")
        for role, specs in (("Input", info.inputs), ("Output", info.outputs))
        for spec in specs
    ]
    return "\n".join([*lines, note]).strip()


def _plain(text: str) -> str:
    return re.sub(r"[^\w-]|\b_|_\b", lambda match: f"&#{ord(match[0])};", text)
