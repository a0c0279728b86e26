"""Keeps a series of requests on one model, so that two models' answers are never mixed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pixrelay import errors
from pixrelay.client.arguments import options_of
from pixrelay.client.connection import for_one_image
from pixrelay.client.description import Description
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import Options

if TYPE_CHECKING:
    from pixrelay.client.api import AsyncClient


class ModelReplacedError(errors.PixrelayError):
    """The server no longer has the model that a series of requests is pinned to."""

    def __init__(self, *_: object) -> None:
        super().__init__("the server's model was replaced, and two models' answers are never mixed")


class Pin:
    """Keeps a series of requests on the version and weights that answered the first of them."""

    def __init__(self, client: "AsyncClient") -> None:
        self._client = client
        self._model: Description | None = None
        self.seen = ""  # as in `Inference`

    @property
    def version(self) -> str | None:
        """The pinned version, if known. A third-party server doesn't say which one answers."""
        ours = self._model.info.version if self._model and self._model.fingerprint else None
        return self._client._version or ours or None

    async def describe(self, *, pin: bool = False) -> ModelInfo:
        """Describes the model. With `pin`, also pins it, unless one is pinned already."""
        model = self._model or await self._client._current_model()
        self._model = model if pin else self._model
        return model.info

    async def predict(self, file: bytes, options: Mapping[str, Any]) -> Any:
        return for_one_image(await self._client._predict_list([file], 0, options_of(options), self))

    async def answers(self, files: list[bytes], options: Options, current: Description) -> Any:
        was_pinned, model = bool(self._model), self._model or current
        # Naming a repository's version keeps it reachable when its share of the traffic changes.
        version = self.version if was_pinned and model.info.traffic else self._client._version
        asked = {"version": version, "fingerprint": model.fingerprint, "seen": self.seen}
        try:
            answers = await self._client._answers(files, options, model, **asked)
        except (errors.StaleModelError, errors.NotFoundError):
            if was_pinned:
                raise ModelReplacedError from None
            raise
        self._model = self._model or model
        if self._model.fingerprint != model.fingerprint:  # A concurrent request set the pin.
            raise ModelReplacedError
        return answers
