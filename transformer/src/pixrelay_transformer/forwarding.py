"""The headers that cross the hop."""

import re

from pixrelay.client.connection import Headers
from pixrelay.errors import StartupError
from pixrelay.protocol.headers import ANSWERS, API_KEY, REQUEST_ID
from pixrelay.settings import TransformerSettings

_ALWAYS = (REQUEST_ID, "traceparent", "tracestate", "authorization", API_KEY, ANSWERS)
# These describe one connection or one body, and the hop has its own.
_NEVER = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|transfer-encoding|accept-encoding"
    r"|content-.*|inference-header-content-length|x-request-timeout|x-pixrelay-.*|grpc-.*|.*-bin"
)


def forwarded_names(settings: TransformerSettings) -> tuple[str, ...]:
    listed = [n.strip().lower() for text in settings.forward_header for n in text.split(",")]
    for name in listed:
        if _NEVER.fullmatch(name) or not re.fullmatch(r"[a-z0-9_.-]+", name):
            raise StartupError(f"--forward-header: {name!r} can't be forwarded")
    return (*_ALWAYS, *listed)


def own_headers(settings: TransformerSettings) -> dict[str, str]:
    return {API_KEY: settings.api_key.strip()} if settings.api_key else {}


def hop_headers(given: Headers, names: tuple[str, ...], own: Headers) -> dict[str, str]:
    return {**{name: given[name] for name in names if name in given}, **own}
