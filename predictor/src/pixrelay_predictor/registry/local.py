"""What the predictor's registries share: models are loaded, leased, drained and closed."""

import asyncio
import logging
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import replace
from time import monotonic

from pixrelay.errors import PixrelayError, StartupError, UnavailableError
from pixrelay.model.info import ModelInfo
from pixrelay.model.overrides import read_recipe_flag
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import hook_model
from pixrelay.protocol.headers import FINGERPRINT, Headers
from pixrelay.resolver.decisions import decisions
from pixrelay.serving.compose import Composer, config_hooks
from pixrelay.serving.registry import Registry, unknown_model
from pixrelay.serving.servable import Servable
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.engines.devices import gpu_fault
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading import load
from pixrelay_predictor.registry.versions import LoadedVersion, Versions
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


class LocalRegistry(Registry):
    is_front = False  # no transformer stands before this one, as in `pixrelay check`
    is_behind_hook = False  # the transformer has --preprocess, as in `pixrelay serve`

    def __init__(self, settings: PredictorSettings) -> None:
        read_recipe_flag(settings)  # a bad one stops start-up, and not a later load
        self._settings = settings
        self._devices: set[str] = set()
        self._has_lost_a_gpu = False
        self._composer = Composer(settings)
        self._models: dict[str, Versions | None] = {}  # None while it loads

    async def close(self) -> None:
        for name in list(self._models):
            await self._serve(name, None)
        await self._composer.close()

    def live(self) -> bool:
        for device in self._devices:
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
        return self._versions(name).describe(version)

    def _versions(self, name: str) -> Versions:
        self._composer.check_loaded()
        if not (versions := self._models.get(name)):
            raise self._absent(name)
        return versions

    def _absent(self, name: str) -> PixrelayError:
        if name in self._models:
            return UnavailableError(f"{name} is still loading; retry soon")
        return unknown_model(name, list(self._models))

    def _check_hooks(self, spec: ModelSpec) -> None:
        has_hook = spec.hook or (self._settings.preprocess and not self.is_front)
        if has_hook and format_of(spec.location).is_handler:
            raise StartupError("with an archive, --preprocess belongs on the transformer")

    async def _load(self, spec: ModelSpec) -> LoadedVersion:
        """Loads and warms a model, which nothing serves yet."""
        started, settings = monotonic(), self._settings
        self._check_hooks(spec)
        if settings.preprocess or self.is_behind_hook:
            spec = replace(spec, overrides=replace(spec.overrides, has_hook=True))
        _, path = hook_model([f"{spec.name}={spec.location}"])
        async with AsyncExitStack() as held:
            if hooks := await config_hooks(spec.hook, settings, path):
                held.push_async_callback(in_daemon_thread, hooks.close)
            loaded = await in_daemon_thread(load, spec)
            loaded.start_tuning()
            info = (
                replace(loaded.info, hooked=True) if hooks or self._composer.hooks else loaded.info
            )
            batcher = Batcher(loaded.engine, info, settings.max_queue_size, loaded.lane_warm_up)
            await in_daemon_thread(batcher.wait_until_warm)
            self._devices.add(loaded.device)
            for decision in decisions(info):
                log.info("%s: %s", info.name, decision)
            log.info("loaded %s on %s in %.1f s", info.name, info.platform, monotonic() - started)
            servable = self._composer.compose(info, batcher, hooks, loaded.text_tower)
            return LoadedVersion(servable, held.pop_all())

    async def _serve(self, name: str, new: Versions | None) -> None:
        """Puts `new` in place, then waits for the versions that it leaves out to drain."""
        old = self._models.get(name)
        if new:
            self._models[name] = new
        else:
            self._models.pop(name, None)
        kept = [*new.loaded.values()] if new else []
        leaving = [each for each in old.loaded.values() if each not in kept] if old else []
        await asyncio.gather(*(each.close() for each in leaving))
