"""Routes for people and for monitoring."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.server import metrics
from pixrelay.server.http.exchange import json_response


async def _root(request: Request) -> Response:
    return json_response({"status": "alive"})


async def _metrics(request: Request) -> Response:
    return Response(metrics.exposition(), headers={"content-type": CONTENT_TYPE_LATEST})


ROUTES = [Route("/", _root), Route("/metrics", _metrics)]
