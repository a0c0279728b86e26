"""ClearML Serving's route: a body with no envelope in, and a bare answer out."""

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import BadInputError, HookError, HookInputError, PixrelayError
from pixrelay.server.backend import Model
from pixrelay.server.http.body import uploaded_files
from pixrelay.server.http.exchange import Exchange, error_response, inference, json_response


async def answer_one(exchange: Exchange, model: Model) -> Response:
    parts = await exchange.parts()
    payload, *others = uploaded_files(parts) if parts else [exchange.body]
    if others:
        raise BadInputError(f"expected one file, got {1 + len(others)}; the v1 route takes several")
    pipeline = exchange.service.pipeline
    return await exchange.reply(
        await pipeline.answer(exchange.call, model, payload, exchange.top_k)
    )


def _error(error: PixrelayError) -> Response:
    """ClearML's clients read `detail`, and expect 422 when user code raises."""
    status = 422 if isinstance(error, HookError | HookInputError) else error.http_status
    response = json_response({"error": str(error), "detail": str(error)}, status)
    for name, value in error_response(error).headers.items():
        response.headers.setdefault(name, value)
    return response


ROUTES = [
    Route(path, inference("serve", answer_one, _error), methods=["POST"])
    for path in ("/serve/{name}", "/serve/{name}/", "/serve/{name}/{version}")
]
