"""The HTTP application: every route, and one shape for every error."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from pixrelay.errors import PixrelayError, quoted
from pixrelay.fronts.http import clearml, pages, repository, status, torchserve, v1, v2
from pixrelay.fronts.http.exchange import error_response, json_response
from pixrelay.serving.data_plane import DataPlane


def create_app(plane: DataPlane) -> ASGIApp:
    # The routes read their own bodies, so FastAPI has nothing to validate or to describe.
    modules = v1, v2, clearml, torchserve, status, repository, pages
    app = FastAPI(
        routes=[route for module in modules for route in module.ROUTES],
        openapi_url=None,
        exception_handlers={PixrelayError: _refused, HTTPException: _unrouted},
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.plane = plane

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """v1 and v2 handle their own errors, so they skip FastAPI's dozen middlewares."""
        for route in (*v1.ROUTES, *v2.ROUTES):
            match, found = route.matches(scope)
            if match is Match.FULL:
                await route.endpoint({**scope, **found, "app": app}, receive, send)
                return
        await app(scope, receive, send)

    return dispatch


async def _refused(request: Request, error: PixrelayError) -> Response:
    return error_response(error)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}; see /docs"
    response = json_response({"error": message}, error.status_code)
    response.headers.update(error.headers or {})
    return response
