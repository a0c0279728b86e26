"""Where the data plane finds models. Each service has its own kind."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from pixrelay.errors import NotFoundError, quoted
from pixrelay.protocol.headers import Headers
from pixrelay.serving.servable import Servable


class Registry(ABC):
    @abstractmethod
    async def start(self) -> None:
        """Loads or connects. The ports are already open; a StartupError stops the service."""

    @abstractmethod
    async def close(self) -> None: ...

    def live(self) -> bool:
        return True

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    async def names(self, headers: Headers) -> list[str]: ...

    @abstractmethod
    async def lease(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        """The model, which stays open until the `with` block ends.

        Raises NotFoundError, or UnavailableError until the model can serve.
        """


def unknown_model(name: str, known: list[str]) -> NotFoundError:
    others = f"; this server has {', '.join(known)}" if known else ""
    return NotFoundError(f"no model named {quoted(name)}{others}")
