"""The predictor's models: loaded, leased to requests, and closed once none uses them."""

import asyncio
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from pixrelay.errors import StartupError, UnavailableError
from pixrelay.model.config import check_sections, hook_for
from pixrelay.model.decisions import decisions
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import hook_model
from pixrelay.protocol.headers import Headers
from pixrelay.serving.compose import Composer
from pixrelay.serving.registry import Registry, unknown_model
from pixrelay.serving.servable import Servable
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.engines.devices import gpu_fault
from pixrelay_predictor.loading import load_model
from pixrelay_predictor.sources import Kind, ModelSource, model_sources, storage_path

log = logging.getLogger(__name__)


@dataclass
class _Loaded:
    servable: Servable
    leases: int = 0

    def __enter__(self) -> Servable:
        self.leases += 1
        return self.servable

    def __exit__(self, *_: object) -> None:
        self.leases -= 1

    async def drain_and_close(self) -> None:
        while self.leases:  # noqa: ASYNC110  each ends by its request's deadline
            await asyncio.sleep(0.05)
        await self.servable.close()


class LocalRegistry(Registry):
    def __init__(self, settings: PredictorSettings, *, is_front: bool = False) -> None:
        """`is_front`: no transformer stands before this one, as in `pixrelay check`."""
        self._settings = settings
        self._is_front = is_front
        self._devices: set[str] = set()
        self._has_lost_a_gpu = False
        self._composer = Composer(settings)
        self._models: dict[str, _Loaded | None] = {}  # None while it loads
        # With a hook, --model may be any file, and only the loaded class can tell.
        if not settings.preprocess:
            self._models = dict.fromkeys(source.name for source in model_sources(settings))

    async def start(self) -> None:
        settings = self._settings
        given_name, model_path = hook_model(settings.model)
        await self._composer.load_hooks(model_path)
        stem = Path(model_path or settings.preprocess or "").stem
        info = ModelInfo(settings.model_name or given_name or stem, hooked=True, platform="python")
        if whole := self._composer.hook_as_model(info):
            if settings.config or settings.labels or settings.model[1:]:
                raise StartupError(
                    "a Preprocess class with process is the whole model: "
                    "it takes no --config, --labels or second --model"
                )
            self._models[info.name] = _Loaded(whole)
            return
        sources = model_sources(settings)
        if not (settings.model or storage_path()):
            log.info("neither --model nor STORAGE_URI is set, so the default model is served")
        for archive in (source for source in sources if source.kind is Kind.ARCHIVE):
            if (settings.preprocess and not self._is_front) or hook_for(archive.name, settings):
                raise StartupError("with an archive, --preprocess belongs on the transformer")
        self._models = dict.fromkeys(source.name for source in sources)
        check_sections(settings, list(self._models))
        for source in sources:
            await self.load(source)

    async def load(self, source: ModelSource) -> None:
        """Warms the model, and puts it in the place of any that has its name."""
        log.info("loading %s from %s", source.name, source.spec)
        started = monotonic()
        _, path = hook_model([f"{source.name}={source.spec}"])
        has_own_hook = await self._composer.load_model_hooks(source.name, path)
        loaded = await in_daemon_thread(load_model, source, self._settings)
        is_hooked = has_own_hook or self._composer.hooks
        info = replace(loaded.info, hooked=True) if is_hooked else loaded.info
        batcher = Batcher(loaded.engine, info, self._settings.max_queue_size, loaded.lane_warm_up)
        await in_daemon_thread(batcher.wait_until_warm)
        self._devices.add(info.origins["device"])
        for decision in decisions(info):
            log.info("%s: %s", info.name, decision)
        old = self._models.get(source.name)
        self._models[source.name] = _Loaded(self._composer.compose(info, batcher))
        log.info("loaded %s on %s in %.1f s", info.name, info.platform, monotonic() - started)
        if old:
            await old.drain_and_close()

    async def unload(self, name: str) -> None:
        if old := self._models.pop(name):
            await old.drain_and_close()

    async def close(self) -> None:
        for name in list(self._models):
            await self.unload(name)
        await self._composer.close()

    def live(self) -> bool:
        for device in self._devices:
            if not self._has_lost_a_gpu and (fault := gpu_fault(device)):
                log.error("%s has failed, and only a restart mends it: %s", device, fault)
                self._has_lost_a_gpu = True
        return not self._has_lost_a_gpu

    def ready(self) -> bool:
        return bool(self._models) and all(self._models.values()) and self.live()

    async def names(self, headers: Headers) -> list[str]:
        return list(self._models)

    async def lease(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        self._composer.check_loaded()
        if name not in self._models:
            raise unknown_model(name, list(self._models))
        if (model := self._models[name]) is None:
            raise UnavailableError(f"{name} is still loading; retry soon")
        model.servable.info.check_version(version)
        return model


create = LocalRegistry
