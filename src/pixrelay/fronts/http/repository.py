"""Triton's calls to list, load and unload the models of a repository."""

import asyncio
from functools import partial
from typing import Any, get_args

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import BadInputError, ForbiddenError, LimitError
from pixrelay.fronts.http.exchange import authenticated, json_response, plane_of
from pixrelay.protocol import jsontext
from pixrelay.protocol.repository import Action, check_parameters

_LARGEST_BODY = 64 << 10


async def _index(http: Request) -> Response:
    headers = authenticated(http)
    ready_only = (await _fields(http)).get("ready") is True
    return json_response(await plane_of(http).index(headers, ready_only=ready_only))


async def _control(action: Action, http: Request) -> Response:
    if _is_cross_origin(http):
        raise ForbiddenError(f"a page of another origin may not {action} a model")
    headers = authenticated(http)
    if not isinstance(parameters := (await _fields(http)).get("parameters") or {}, dict):
        raise BadInputError("parameters: expected a JSON object")
    check_parameters(parameters)
    await plane_of(http).registry.control(action, http.path_params["name"], headers)
    return json_response({})


def _is_cross_origin(http: Request) -> bool:
    """Any page can make its visitor's browser send a POST. Other clients send neither header."""
    if site := http.headers.get("sec-fetch-site"):  # unlike Origin, it works behind any proxy
        return site != "same-origin"
    origin = http.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != http.headers.get("host")


async def _fields(http: Request) -> dict[str, Any]:
    body, seconds = b"", plane_of(http).settings.read_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in http.stream():
                if len(body := body + chunk) > _LARGEST_BODY:
                    raise LimitError(f"this route has a fixed limit of {_LARGEST_BODY} bytes")
    except (TimeoutError, ClientDisconnect):
        raise LimitError(f"the body did not arrive within {seconds:g} s (--read-timeout)") from None
    if not isinstance(fields := jsontext.loads(body.strip() or b"{}", arrays=False), dict):
        raise BadInputError("expected a JSON object, or no body")
    return fields


ROUTES = [
    Route("/v2/repository/index", _index, methods=["POST"]),
    *(
        Route(f"/v2/repository/models/{{name}}/{each}", partial(_control, each), methods=["POST"])
        for each in get_args(Action)
    ),
]
