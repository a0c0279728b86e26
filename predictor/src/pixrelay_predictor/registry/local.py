"""What the predictor's registries share: the models in memory, and their leases."""

import logging
from contextlib import AbstractContextManager

from pixrelay.errors import PixrelayError, UnavailableError
from pixrelay.model.info import ModelInfo
from pixrelay.model.overrides import read_recipe_flag
from pixrelay.protocol.headers import FINGERPRINT, Headers
from pixrelay.serving.members import Models, members_of
from pixrelay.serving.registry import Registry, unknown_model
from pixrelay.serving.servable import Servable
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.engines.devices import gpu_fault
from pixrelay_predictor.registry.opener import Opener
from pixrelay_predictor.registry.versions import Versions

log = logging.getLogger(__name__)


class LocalRegistry(Registry):
    def __init__(self, settings: PredictorSettings, opener: Opener) -> None:
        read_recipe_flag(settings)  # so that a bad --recipe fails at start-up, not at a later load
        self._settings = settings
        self._opener = opener
        self._composer = opener.composer
        self._has_lost_a_gpu = False
        self._models: dict[str, Versions | None] = {}  # None while it loads
        self.for_pipelines = Models(self.describe, self.lease, bool(settings.preprocess))

    async def close(self) -> None:
        while self._models:
            _, versions = self._models.popitem()
            for each in versions.loaded.values() if versions else ():
                await each.close()
        await self._composer.close()

    def live(self) -> bool:
        for device in self._opener.devices:
            if not self._has_lost_a_gpu and (fault := gpu_fault(device)):
                log.error("%s has failed, and only a restart mends it: %s", device, fault)
                self._has_lost_a_gpu = True
        return not self._has_lost_a_gpu

    async def names(self, headers: Headers) -> list[str]:
        return list(self._models)

    async def lease(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        return self._versions(name).choose(version, headers.get(FINGERPRINT))

    async def describe(self, name: str, version: str, headers: Headers) -> ModelInfo:
        return self._versions(name).metadata.of(version)

    async def check_ready(self, name: str, version: str, headers: Headers) -> None:
        if (info := await self.describe(name, version, headers)).pipeline:
            await self._check_members(info, headers)

    async def _check_members(self, pipeline: ModelInfo, headers: Headers) -> None:
        await members_of(pipeline, self.for_pipelines, headers)

    def _versions(self, name: str) -> Versions:
        self._composer.check_loaded()
        if not (versions := self._models.get(name)):
            raise self._absent(name)
        return versions

    def _absent(self, name: str) -> PixrelayError:
        if name in self._models:
            return UnavailableError(f"{name} is still loading; retry soon")
        return unknown_model(name, list(self._models))
