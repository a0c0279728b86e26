"""The headers that cross the hop."""

import re

from pixrelay.errors import StartupError
from pixrelay.protocol.headers import API_KEY, IDENTIFIERS, Headers
from pixrelay.serving.keys import Keys
from pixrelay.settings import TransformerSettings

_ALWAYS = (*IDENTIFIERS, "authorization", API_KEY)
# These describe one connection or one body, and the hop has its own.
_NEVER = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|transfer-encoding|accept-encoding"
    r"|content-.*|inference-header-content-length|x-request-timeout|x-pixrelay-.*|grpc-.*|.*-bin"
)


class Forwarding:
    def __init__(self, settings: TransformerSettings) -> None:
        listed = [n.strip().lower() for text in settings.forward_header for n in text.split(",")]
        for name in listed:
            if _NEVER.fullmatch(name) or not re.fullmatch(r"[a-z0-9_.-]+", name):
                raise StartupError(f"--forward-header: {name!r} can't be forwarded")
        self._names = (*_ALWAYS, *listed)
        self.keys = Keys(settings)

    def headers(self, given: Headers) -> dict[str, str]:
        return {name: given[name] for name in self._names if name in given} | self.keys.as_header()


def credentials_in(forwarded: Headers) -> frozenset[tuple[str, str]]:
    """The forwarded headers that might authorise a caller: all but the request and trace ids."""
    return frozenset(item for item in forwarded.items() if item[0] not in IDENTIFIERS)
