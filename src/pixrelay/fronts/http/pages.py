"""Routes for people and for monitoring. The pages hold nothing secret, so they need no key."""

from importlib.util import find_spec
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pixrelay.fronts.http.exchange import headers_of, json_response, plane_of
from pixrelay.process import metrics

_STATIC = Path(__file__).with_name("static")
_OURS = {file.name for file in _STATIC.iterdir() if file.suffix != ".html"}
_SWAGGER_UI = ("swagger-ui.css", "swagger-ui-bundle.js")
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _file(path: Path) -> Response:
    return FileResponse(path, headers=_HEADERS)


async def _root(request: Request) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        response = _file(_STATIC / "playground.html")
    else:
        response = json_response({"status": "alive"})
    response.headers["vary"] = "accept"
    return response


async def _docs(request: Request) -> Response:
    return _file(_STATIC / "docs.html")


async def _static(request: Request) -> Response:
    name = request.path_params["name"]
    if name in _OURS:
        return _file(_STATIC / name)
    if name in _SWAGGER_UI and (package := find_spec("fastapi_swagger")) and package.origin:
        return _file(Path(package.origin).with_name("resources") / name)
    raise HTTPException(404)


async def _openapi(request: Request) -> Response:
    from pixrelay.fronts.http import openapi  # most services are never asked

    only = request.query_params.get("model")
    response = json_response(await openapi.document(plane_of(request), headers_of(request), only))
    response.headers["cache-control"] = "no-store"  # it depends on the caller's key
    return response


async def _metrics(request: Request) -> Response:
    page = await metrics.page(plane_of(request).settings)
    return Response(page, headers={"content-type": CONTENT_TYPE_LATEST})


ROUTES = [
    Route("/", _root),
    Route("/metrics", _metrics),
    Route("/docs", _docs),
    Route("/openapi.json", _openapi),
    Route("/static/{name}", _static),
]
