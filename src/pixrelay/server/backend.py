"""What a service puts behind the shared fronts: local models, or a predictor's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from pixrelay.errors import NotFoundError, quoted
from pixrelay.model_info import ModelInfo
from pixrelay.server.call import Call
from pixrelay.server.hooks import Hooks
from pixrelay.tensors import Tensors

Headers = Mapping[str, str]  # with lower-case names


class Model(ABC):
    info: ModelInfo
    # True for a predictor that reads payloads with code of its own.
    relays_payloads = False
    # False if it can't be replaced under a request, which would then start again.
    replaceable = True

    @property
    def image_input(self) -> tuple[str, str]:
        """The name and the datatype in which `infer` wants image tensors."""
        return self.info.inputs[0].name, self.info.inputs[0].dtype

    @abstractmethod
    def check_room(self) -> None:
        """Raise OverloadedError if a request would be refused, before it is decoded in vain."""

    @abstractmethod
    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        """The most rows to give one `infer`; None if the rows may not be separated."""

    @abstractmethod
    async def infer(self, call: Call, inputs: Tensors) -> Tensors: ...


class Backend(ABC):
    # What a hook's `load` is given.
    model_path: str | None = None

    @abstractmethod
    async def start(self, hooks: Hooks | None) -> None:
        """Load or connect. The ports are already open; a StartupError stops the service."""

    @abstractmethod
    async def close(self) -> None: ...

    def live(self) -> bool:
        return True

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    async def names(self, headers: Headers) -> list[str]: ...

    @abstractmethod
    async def model(self, name: str, version: str, headers: Headers) -> Model:
        """Raises NotFoundError, or UnavailableError until the model can serve."""


def unknown_model(name: str, known: list[str]) -> NotFoundError:
    others = f"; this server has {', '.join(known)}" if known else ""
    return NotFoundError(f"no model named {quoted(name)}{others}")


def check_version(info: ModelInfo, version: str) -> None:
    if version and info.versions and version not in info.versions:
        raise NotFoundError(
            f"{info.name} has no version {quoted(version)}; it has {', '.join(info.versions)}"
        )
