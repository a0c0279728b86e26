"""A connection to one server by one protocol. Failures are raised as PixrelayErrors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from pixrelay.errors import (
    BadInputError,
    ModelError,
    NotFoundError,
    PixrelayError,
    UnreachableError,
    redact,
)
from pixrelay.imaging.geometry import Placement
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT, OPTIONS, PLACEMENT, SEEN, Headers
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.protocol.repository import LAZY_LOADING, Action, Index
from pixrelay.tensors import Tensors


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    tls: bool = False
    ca: Path | None = None  # CA certificates to trust in place of the system's
    ca_version: int = 0  # changes when `ca` is renewed, which forces a new connection
    ip: str | None = None  # where to connect; `host` is still what routing and TLS see
    prefix: str = ""  # a path before every REST route
    largest_grpc_reply: int = -1  # in bytes; -1 is no limit

    @classmethod
    def parse(cls, text: str, ca: Path | None, *, tls: bool = False) -> "Target":
        """From `[http[s]://]HOST[:PORT][/PREFIX]`. Raises ValueError."""
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
            raise ValueError("expected http[s]://HOST[:PORT]")
        url.hostname.encode("idna")
        tls = tls or url.scheme == "https"
        port = url.port or (443 if tls else 80)
        return cls(url.hostname, port, tls, ca, prefix=url.path.rstrip("/"))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def address(self) -> str:
        host = self.ip or self.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


@dataclass(slots=True)
class Inference:
    model: str
    inputs: Tensors
    headers: Headers
    outputs: Sequence[TensorSpec] = ()  # these give v1's rows their names and dtypes
    version: str = ""
    fingerprint: str | None = None  # of the pixrelay model that the inputs are prepared for
    options: Options | None = None
    wants_answers: bool = False  # ask a pixrelay server for answers, as one tensor of JSON
    placement: Placement | None = None  # where the photo lies in the tensor, for those answers
    claim: Callable[[int], None] | None = None  # claims memory for the reply as it arrives
    seen: str = ""  # for a pixrelay server: why the photos are not new traffic

    @property
    def parameters(self) -> Options:
        """The options that cross in the body, since a header could not hold them."""
        return {k: v for k, v in (self.options or {}).items() if k == CANDIDATE_LABELS}

    @property
    def all_headers(self) -> dict[str, str]:
        headers = dict(self.headers)
        if self.fingerprint:
            headers[FINGERPRINT] = self.fingerprint
        if self.options and (short := self.options.keys() - self.parameters.keys()):
            headers[OPTIONS] = urlencode({k: v for k, v in self.options.items() if k in short})
        if self.wants_answers:
            headers[ANSWERS] = "5"  # 0.2.0 would take any other value for a top_k
        if self.placement:
            headers[PLACEMENT] = json.dumps(self.placement)
        if self.seen:
            headers[SEEN] = self.seen
        return headers


class Connection(ABC):
    """Create and use it on one event loop."""

    CONNECT_TIMEOUT = 2.0
    METADATA_TIMEOUT = 10.0
    LOAD_TIMEOUT = 1800.0

    extensions: frozenset[str] = frozenset()  # of a pixrelay server, once they have been read

    @property
    def describe_timeout(self) -> float:
        """A lazy predictor may have to convert a model before it can describe it."""
        return self.LOAD_TIMEOUT if LAZY_LOADING in self.extensions else self.METADATA_TIMEOUT

    async def read_extensions(self, headers: Headers) -> None:
        """Ignores a third-party server's, since its owner may rely on us to hide its repository."""
        server = {}
        with suppress(NotFoundError, BadInputError, ModelError):
            server = await self.server_metadata(headers)
        is_ours = server.get("name") == "pixrelay"
        self.extensions = frozenset(server.get("extensions", ()) if is_ours else ())

    @abstractmethod
    async def ready(self) -> bool: ...

    @abstractmethod
    async def names(self, headers: Headers) -> list[str] | None:
        """None if the server can't list its models."""

    @abstractmethod
    async def metadata(self, model: str, version: str, headers: Headers) -> dict[str, Any]:
        """The model's v2 metadata, or only its name if the server has it but describes nothing."""

    @abstractmethod
    async def server_metadata(self, headers: Headers) -> dict[str, Any]: ...

    @abstractmethod
    async def index(self, headers: Headers, *, ready_only: bool = False) -> Index: ...

    @abstractmethod
    async def check_ready(self, model: str, version: str, headers: Headers) -> None:
        """Asks a pixrelay server. Raises NotFoundError or UnavailableError."""

    @abstractmethod
    async def control(self, action: Action, model: str, headers: Headers) -> None: ...

    @abstractmethod
    async def infer(self, sent: Inference, timeout: float) -> Tensors: ...

    async def is_binary(self, headers: Headers) -> bool:
        """Whether tensors travel as bytes, and not as JSON."""
        return False

    @abstractmethod
    async def close(self) -> None: ...


def for_one_image(rows: Any) -> Any:
    """Another server may give no batch dimension, or a row for each box. All of that is kept."""
    return rows[0] if isinstance(rows, list) and len(rows) == 1 else rows


def unreachable(reason: object) -> UnreachableError:
    return UnreachableError(f"the connection failed: {redact(str(reason))}")


@contextmanager
def reading_reply() -> Iterator[None]:
    """A reply that can't be read is the server's fault, not the caller's."""
    try:
        yield
    except (PixrelayError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelError(f"the model's reply can't be read: {error}") from None
