"""The HTTP application: every route, and one shape for every error."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from pixrelay.errors import PixrelayError, quoted
from pixrelay.server.http import clearml_routes, pages, torchserve_routes, v1_routes, v2_routes
from pixrelay.server.http.exchange import error_response, json_response
from pixrelay.server.service import Service


def create_app(service: Service) -> FastAPI:
    # The routes read their own bodies, so FastAPI has nothing to validate or to describe.
    modules = (v1_routes, v2_routes, clearml_routes, torchserve_routes, pages)
    app = FastAPI(
        routes=[route for module in modules for route in module.ROUTES],
        openapi_url=None,
        exception_handlers={PixrelayError: _refused, HTTPException: _unrouted},
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = service
    return app


async def _refused(request: Request, error: PixrelayError) -> Response:
    return error_response(error)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}; see /docs"
    response = json_response({"error": message}, error.status_code)
    response.headers.update(error.headers or {})
    return response
