"""ClearML Serving's route: a body with no envelope in, and a bare answer out."""

import re

import pybase64
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import BadInputError, PixrelayError
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.handler import JSON, Field
from pixrelay.server.backend import Model, check_version
from pixrelay.server.handler_model import HandlerModel
from pixrelay.server.http.body import uploaded_files
from pixrelay.server.http.exchange import Exchange, Inference, error_response

# The hop keeps an error's status and message, so the message tells whether a hook raised.
_FROM_HOOK = re.compile(r"(?:(?:pre|post)?process raised|the hook's result is not JSON)")


async def answer_one(exchange: Exchange, model: Model) -> Response:
    parts = await exchange.parts()
    payload, *others = uploaded_files(parts) if parts else [exchange.body]
    if others:
        raise BadInputError(f"expected one file, got {1 + len(others)}; the v1 route takes several")
    service, call = exchange.service, exchange.call
    if isinstance(model, HandlerModel) and not service.settings.preprocess:
        row = [Field("body", payload, JSON if jsontext.looks_like_json(payload) else "")]
        return await exchange.reply(v1.rows_of({"output-0": await model.results(call, [row])})[0])
    if model.relays_payloads and unwrap_base64(payload) is not payload:
        # The predictor takes one layer of base64 off, and its hook must get the body as it came.
        payload = b"data:;base64," + pybase64.b64encode(payload)
    try:
        answer = await service.pipeline.answer(call, model, payload, exchange.top_k)
    except PixrelayError as error:  # a relayed body is a lone instance, which our caller never saw
        raise type(error)(str(error).removeprefix("instances[0]: ")) from None
    return await exchange.reply(answer)


async def _serve(exchange: Exchange, model: Model) -> Response:
    check_version(model.info, exchange.query("version") or "")
    return await answer_one(exchange, model)


def _error(error: PixrelayError) -> Response:
    """ClearML's clients read `detail`, and expect 422 when user code raises."""
    response = error_response(error, detail=str(error))
    if _FROM_HOOK.match(str(error)):
        response.status_code = 422
    return response


ROUTES = [
    Route(path, Inference("serve", _serve, _error), methods=["POST"])
    for path in ("/serve/{name}", "/serve/{name}/", "/serve/{name}/{version}")
]
