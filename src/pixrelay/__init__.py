"""Serve a PyTorch image model on Kubernetes.

The names in `__all__` are the public Python interface. Every module is private.
"""

from typing import TYPE_CHECKING, Any

from pixrelay.errors import (
    BadInputError,
    DeadlineError,
    LimitError,
    ModelError,
    NotFoundError,
    OverloadedError,
    PixrelayError,
    UnauthenticatedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from pixrelay.client.api import AsyncClient, Client
    from pixrelay.model.contract import TensorSpec
    from pixrelay.protocol.files import Response

__version__ = "0.3.0"
__all__ = [
    "AsyncClient",
    "BadInputError",
    "Client",
    "DeadlineError",
    "LimitError",
    "ModelError",
    "NotFoundError",
    "OverloadedError",
    "PixrelayError",
    "Response",
    "TensorSpec",
    "UnauthenticatedError",
    "UnavailableError",
]

# Imported on first use, so that `pixrelay --help` does not wait for numpy and gRPC.
_LAZY = {
    "AsyncClient": "client.api",
    "Client": "client.api",
    "TensorSpec": "model.contract",
    "Response": "protocol.files",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pixrelay' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"pixrelay.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
