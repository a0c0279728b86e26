"""The HTTP application: every route, and one shape for every error."""

from starlette.exceptions import HTTPException
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from pixrelay.errors import PixrelayError, quoted
from pixrelay.fronts.http import (
    clearml,
    huggingface,
    openai,
    pages,
    repository,
    status,
    torchserve,
    v1,
    v2,
)
from pixrelay.fronts.http.exchange import error_response, json_response
from pixrelay.serving.data_plane import DataPlane


def create_app(plane: DataPlane) -> ASGIApp:
    modules = v1, v2, clearml, torchserve, openai, huggingface, status, repository, pages
    router = Router([route for module in modules for route in module.ROUTES])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # With `app` set, the router raises its 404 for us to format.
        scope.update(app=app, plane=plane)
        try:
            await router(scope, receive, send)
            return
        except PixrelayError as error:
            response = error_response(error)
        except HTTPException as error:
            message = f"{error.detail}: {scope['method']} {quoted(scope['path'])}; see /docs"
            response = json_response({"error": message}, error.status_code)
            response.headers.update(error.headers or {})
        await response(scope, receive, send)

    return app
