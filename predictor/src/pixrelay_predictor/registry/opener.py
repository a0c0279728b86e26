"""Turns a spec into a version that can serve, with its hooks and its batcher."""

import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from time import monotonic

from pixrelay.errors import StartupError, UnavailableError
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import hook_model
from pixrelay.resolver.decisions import decisions
from pixrelay.resolver.pipelines import Member
from pixrelay.serving.compose import Composer, config_hooks
from pixrelay.serving.members import Models, members_of
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.memory import Footprint
from pixrelay_predictor.loading.model_memory import ModelMemory
from pixrelay_predictor.registry.versions import LoadedVersion
from pixrelay_predictor.spec import ModelSpec, PipelineSpec

log = logging.getLogger(__name__)


class Opener:
    def __init__(
        self, settings: PredictorSettings, *, is_front: bool, is_behind_hook: bool
    ) -> None:
        self.composer = Composer(settings)
        self.memory = ModelMemory(settings)
        self.devices: set[str] = set()  # that models have been loaded on
        self._settings = settings
        self._is_front = is_front  # no transformer is in front of us, as in `pixrelay check`
        self._is_behind_hook = is_behind_hook  # the transformer has --preprocess, as in `serve`

    def completed(self, spec: ModelSpec) -> ModelSpec:
        """Adds whether a --preprocess hook applies. `describe` and `load` need a completed spec."""
        settings = self._settings
        has_hook = spec.hook or (settings.preprocess and not self._is_front)
        if has_hook and format_of(spec.location).is_handler:
            raise StartupError("with an archive, --preprocess belongs on the transformer")
        if settings.preprocess or self._is_behind_hook:
            return replace(spec, overrides=replace(spec.overrides, has_hook=True))
        return spec

    async def describe(self, spec: ModelSpec, need: Footprint) -> ModelInfo:
        """What `load` would serve, without compiling it."""
        return self.as_served(await in_daemon_thread(self.memory.describe, spec, need), spec)

    async def load(self, spec: ModelSpec, need: Footprint) -> LoadedVersion:
        """Loads and warms a model, which nothing serves yet."""
        started, settings = monotonic(), self._settings
        _, path = hook_model([f"{spec.name}={spec.location}"])
        load = partial(self.memory.load, spec, need, on_demand=settings.model_control == "lazy")
        async with AsyncExitStack() as held:
            if hooks := await config_hooks(spec.hook, settings, path):
                held.push_async_callback(in_daemon_thread, hooks.close)
            loaded = await in_daemon_thread(load)
            info = self.as_served(loaded.info, spec)
            batcher = Batcher(loaded.engine, info, settings.max_queue_size, loaded.lane_warm_up)
            await in_daemon_thread(batcher.wait_until_warm)
            self.devices.add(loaded.device)
            for decision in () if spec.is_reload else decisions(info):
                log.info("%s: %s", info.name, decision)
            log.info("loaded %s on %s in %.1f s", info.name, info.platform, monotonic() - started)
            servable = self.composer.compose(info, batcher, hooks, loaded.text_tower)
            return LoadedVersion(servable, held.pop_all())

    async def load_pipeline(self, spec: PipelineSpec, models: Models) -> LoadedVersion:
        """It finds its two models for each request, so `check_pipeline` is a step of its own."""
        async with AsyncExitStack() as held:
            if hooks := await config_hooks(spec.hook, self._settings, None):
                held.push_async_callback(in_daemon_thread, hooks.close)
            servable = self.composer.pipeline(self.as_served(spec.info, spec), models, hooks)
            return LoadedVersion(servable, held.pop_all())

    def as_served(self, info: ModelInfo, spec: ModelSpec | PipelineSpec) -> ModelInfo:
        return replace(info, has_custom_io=True) if spec.hook or self.composer.hooks else info


class PipelineError(StartupError):
    """A pipeline's models don't suit it. That may change while its own files stay the same."""


async def check_pipeline(info: ModelInfo, models: Models) -> tuple[Member, Member]:
    try:
        members = await members_of(info, models, {})
    except UnavailableError as error:
        raise PipelineError(str(error)) from None
    for decision in decisions(info):
        log.info("%s: %s", info.name, decision)
    return members
