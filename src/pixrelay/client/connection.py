"""One server, called by one protocol. Failures are raised as the error table's kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixrelay.errors import ModelError, PixrelayError, UnreachableError, redact
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol.headers import Headers
from pixrelay.tensors import Tensors

CONNECT_TIMEOUT = 2.0
METADATA_TIMEOUT = 10.0
# What a pixrelay server gives when a request has the ANSWERS header.
ANSWER_OUTPUTS = (TensorSpec("BYTES", [-1], name="answers"),)


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    tls: bool = False
    ca: Path | None = None  # authorities to trust in place of the system's
    ip: str | None = None  # where to connect; `host` is still what routing and TLS see
    prefix: str = ""  # a path before every REST route

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def address(self) -> str:
        host = self.ip or self.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


class Connection(ABC):
    """Create and use it on one event loop."""

    @abstractmethod
    async def ready(self) -> bool: ...

    @abstractmethod
    async def names(self, headers: Headers) -> list[str] | None:
        """None if the server can't list its models."""

    @abstractmethod
    async def metadata(self, model: str, headers: Headers) -> dict[str, Any]:
        """As v2 defines it; only the name if the server has the model but says no more."""

    @abstractmethod
    async def infer(
        self,
        model: str,
        version: str,
        inputs: Tensors,
        *,
        headers: Headers,
        timeout: float,
        outputs: Sequence[TensorSpec] = (),
    ) -> Tensors:
        """`outputs` gives v1's rows their names and dtypes."""

    @abstractmethod
    async def is_binary(self, headers: Headers) -> bool:
        """Whether tensors travel as bytes, and not as JSON."""

    @abstractmethod
    async def close(self) -> None: ...


def unreachable(reason: object) -> UnreachableError:
    return UnreachableError(f"the connection failed: {redact(str(reason))}")


@contextmanager
def reading_reply() -> Iterator[None]:
    """A reply that can't be read is the server's fault, not the caller's."""
    try:
        yield
    except (PixrelayError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelError(f"the model's reply can't be read: {error}") from None
