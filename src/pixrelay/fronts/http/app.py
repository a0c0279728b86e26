"""The HTTP application: every route, and one shape for every error."""

from functools import lru_cache

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from pixrelay.errors import PixrelayError, quoted
from pixrelay.fronts.http import clearml, pages, status, torchserve, v1, v2
from pixrelay.fronts.http.exchange import HttpExchange, error_response, json_response
from pixrelay.serving.data_plane import DataPlane

_MODULES = (v1, v2, clearml, torchserve, status, pages)
_ROUTES = [route for module in _MODULES for route in module.ROUTES]


def create_app(plane: DataPlane) -> ASGIApp:
    # The routes read their own bodies, so FastAPI has nothing to validate or to describe.
    app = FastAPI(
        routes=list(_ROUTES),
        openapi_url=None,
        exception_handlers={PixrelayError: _refused, HTTPException: _unrouted},
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.plane = plane

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """Inference handles its own errors, so it need not pass through a dozen middlewares."""
        found = _match(scope["method"], scope["path"])
        scope.update(found, app=app)
        await found.get("endpoint", app)(scope, receive, send)

    return dispatch


@lru_cache(64)
def _match(method: str, path: str) -> Scope:
    """What the router would add to the scope of an inference request."""
    for route in _ROUTES:
        match, found = route.matches({"type": "http", "method": method, "path": path})
        if match is Match.FULL:
            return found if found["endpoint"] in HttpExchange.__subclasses__() else {}
    return {}


async def _refused(request: Request, error: PixrelayError) -> Response:
    return error_response(error)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}; see /docs"
    response = json_response({"error": message}, error.status_code)
    response.headers.update(error.headers or {})
    return response
