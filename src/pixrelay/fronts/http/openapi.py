"""The OpenAPI document, made for each request from the models that the caller may see."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from pixrelay import __version__
from pixrelay.errors import PixrelayError, UnauthenticatedError
from pixrelay.fronts.http import openapi_dialects as dialects
from pixrelay.fronts.http.model_states import model_states
from pixrelay.fronts.http.openapi_bodies import Bodies
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import jsontext
from pixrelay.protocol.headers import API_KEY, Headers
from pixrelay.protocol.schema import Json, query_parameter, record
from pixrelay.serving.data_plane import DataPlane

_ABOUT = (
    "KServe's v1 protocol, the Open Inference Protocol (v2), OpenAI's embeddings, Hugging Face's "
    "task API, and the routes of ClearML Serving and TorchServe. The v2 calls are also served over "
    "gRPC, on a port of their own."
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
    "/v1/models": ("The models' names, also in OpenAI's form", True),
    "/v2": ("The server's name, version and extensions", True),
    "/v2/health/live": ("Liveness", False),
    "/v2/health/ready": ("Readiness", False),
    "/ping": ("Readiness, as TorchServe states it", False),
    "/metrics": ("Prometheus metrics", False),
}
_CROPS = query_parameter("crops", "Adds `crops`: each image as the model saw it, in PNG.", False)
_PREVIEWS = query_parameter("previews", "Adds `previews`: each photo as a small JPEG.", False)
_OUR_ERROR = {"$ref": "#/components/schemas/Error"}
_MOST_DESCRIBED = 20  # models; a viewer is slow with more
_MODEL = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}


async def document(plane: DataPlane, headers: Headers, only: str | None = None) -> Json:
    """Never fails: models that are not described are covered by routes with `{model}`."""
    models: list[ModelInfo] = []
    needs_key = bool(plane.keys.now())
    try:
        plane.keys.check(headers)
        models, note = await _described(plane, headers, only)
    except UnauthenticatedError:  # it may be the predictor's
        needs_key, note = True, "Authorize with the API key to see the models and their examples."
    except PixrelayError:
        note = _NOT_READY
    paths = {path: item for info in models for path, item in _model_paths(info).items()}
    if note:
        paths |= _model_paths(None)
    paths["/v1/embeddings"] = _post(
        {"tags": ["OpenAI"], "summary": "Embed texts and images; also at /embeddings"},
        dialects.embeddings_request(models),
        dialects.EMBEDDINGS_REPLY,
        dialects.OPENAI_ERROR,
    )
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


async def _described(
    plane: DataPlane, headers: Headers, only: str | None
) -> tuple[list[ModelInfo], str]:
    """The models to describe, and a note on the rest. An unloaded one is left out unless named."""
    states = await model_states(plane, headers)
    ready = [name for name, state in states.items() if state == "ready"]
    models = []
    for name in [only] if only else ready[:_MOST_DESCRIBED]:
        try:
            models.append(await plane.model_info(name, "", headers))
        except UnauthenticatedError:
            raise
        except PixrelayError:
            if name in states:
                states[name] = "loading" if states[name] == "loading" else "failed"
    failed = [name for name, state in states.items() if state == "failed"]
    loading = [name for name, state in states.items() if state == "loading"]
    notes = [_NOT_READY] if loading or not states else []
    if failed:
        names = ", ".join(map(_plain, failed[:_MOST_DESCRIBED]))
        notes.append(f"These models can't be served, and the log says why: {names}.")
    if (others := len(states) - len(models) - len(failed) - len(loading)) > 0:
        notes.append(f"Models not shown: {others}. Add `?model=NAME` to this address to see one.")
    return models, "\n\n".join(notes)


def _model_paths(info: ModelInfo | None) -> Json:
    tag, name = (info.name, quote(info.name, safe="")) if info else ("any model", "{model}")
    model = info or ModelInfo(tag, task="classification", has_custom_io=True)
    bodies = Bodies(model)
    contract = _contract(info, bodies.note) if info else ""
    crops = [_CROPS, _PREVIEWS] if info and info.takes_photos else []

    def post(summary: str, request: Json, reply: Json, query: Sequence[Json] = ()) -> Json:
        parameters = list(map(_without_default, query))
        about = {"tags": [tag], "summary": summary, "description": contract}
        return _post(about | {"parameters": parameters}, request, reply, _OUR_ERROR)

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
    if bodies.takes_files:
        paths[f"/models/{name}"] = post(
            "The model's task, by Hugging Face's API",
            dialects.task_request(model, bodies),
            dialects.task_reply(model),
        )
    any_model = {} if info else {"parameters": [_MODEL]}
    return {path: item | any_model for path, item in paths.items()}


def _post(about: Json, request: Json, reply: Json, error: Json) -> Json:
    errors = {status: _reply(meaning, error) for status, meaning in _ERRORS.items()}
    body = {"required": True, "content": request}
    responses = {"200": _reply("The answer.", reply), **errors}
    return {"post": about | {"requestBody": body, "responses": responses}}


def _without_default(parameter: Json) -> Json:
    """Moves the default into the text: Swagger UI would send it, overriding the body's value."""
    schema = dict(parameter["schema"])
    default = schema.pop("default", None)
    stated = f" Default: `{jsontext.dumps(default).decode()}`." if default is not None else ""
    return parameter | {"schema": schema, "description": parameter["description"] + stated}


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
