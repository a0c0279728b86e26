"""Where the data plane finds models. Each service has its own kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from pixrelay.errors import BadInputError, NotFoundError, quoted
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.repository import Action, Index
from pixrelay.serving.members import Models
from pixrelay.serving.servable import Servable

_MOST_NAMES = 20  # model names listed in an error message


class Registry(ABC):
    after_change: Callable[[], None]  # set by the data plane; call it after a load or an unload
    extensions: tuple[str, ...] = ()  # added to the extensions in the server's metadata
    for_pipelines: Models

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
        """Leases the model, which stays loaded until the `with` block ends.

        Without a version, one is drawn by traffic share. Raises NotFoundError, or UnavailableError
        until the model can serve.
        """

    @abstractmethod
    async def describe(self, name: str, version: str, headers: Headers) -> ModelInfo:
        """Without a version, describes the one with the largest share. Raises as `lease` does."""

    def must_load(self, name: str) -> bool:
        """Whether the model exists, and `lease` would wait for its load."""
        return False

    async def check_ready(self, name: str, version: str, headers: Headers) -> None:
        """Raises as `lease` would."""
        await self.describe(name, version, headers)

    async def index(self, headers: Headers) -> Index | None:
        """Every version in the repository. None if there is no repository."""
        return None

    async def control(self, action: Action, name: str, headers: Headers) -> None:
        raise BadInputError(
            f"can't {action} a model: the predictor was not started with --model-control explicit"
        )


def unknown_model(name: str, known: list[str]) -> NotFoundError:
    others = f"; this server has {', '.join(known[:_MOST_NAMES])}" if known else ""
    if len(known) > _MOST_NAMES:
        others += f" and {len(known) - _MOST_NAMES} more"
    return NotFoundError(f"no model named {quoted(name)}{others}")
