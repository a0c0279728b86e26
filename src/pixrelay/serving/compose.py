"""Chooses each model's kind of Servable, once. No other file asks which kind it has."""

from collections.abc import Sequence
from pathlib import Path

from pixrelay.errors import TWO_HOOKS, StartupError, UnavailableError
from pixrelay.imaging.formats import import_decoders
from pixrelay.model.config_file import has_hooks, hook_for
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol import handler
from pixrelay.resolver.pipelines import Member
from pixrelay.serving.handler_model import HandlerModel
from pixrelay.serving.hooked_model import HookedModel
from pixrelay.serving.hooks import Hooks
from pixrelay.serving.image_model import ImageModel
from pixrelay.serving.members import Models
from pixrelay.serving.photos import PhotoReader
from pixrelay.serving.pipeline_model import PipelineModel, Steps
from pixrelay.serving.relay import Relay
from pixrelay.serving.servable import RemoteRunner, Runner, Servable
from pixrelay.serving.texts import DormantTower, LocalEncoder, RemoteEncoder
from pixrelay.serving.tiled_model import TiledModel
from pixrelay.serving.two_tower_model import TwoTowerModel
from pixrelay.settings import ServerSettings


class Composer:
    """Holds what a service's models share: the decoders, and the user's Preprocess classes."""

    def __init__(self, settings: ServerSettings) -> None:
        if settings.preprocess and has_hooks(settings):
            raise StartupError(TWO_HOOKS)
        self.hooks: Hooks | None = None  # of --preprocess
        self._model_hooks: dict[str, Hooks] = {}  # from the config; "" is for all other models
        self._is_loaded = not (settings.preprocess or settings.config)
        self._settings = settings
        self._reader = PhotoReader(settings)
        import_decoders()

    async def load_hooks(self, model_path: str | None, models: Sequence[str] = ()) -> None:
        """Loads --preprocess, and the config's hooks for `models`, which run on another service."""
        if path := self._settings.preprocess:
            self.hooks = await in_daemon_thread(Hooks, path, model_path)
        for name in models:
            if hooks := await config_hooks(hook_for(name, self._settings), self._settings, None):
                self._model_hooks[name] = hooks
        self._is_loaded = True

    def check_loaded(self) -> None:
        if not self._is_loaded:
            raise UnavailableError("the Preprocess class is still loading")

    async def close(self) -> None:
        for hooks in filter(None, (self.hooks, *self._model_hooks.values())):
            await in_daemon_thread(hooks.close)

    @property
    def is_a_model(self) -> bool:
        """Whether the class of --preprocess has `process`, and so needs nothing behind it."""
        return bool(self.hooks and self.hooks.has("process"))

    def hook_as_model(self, info: ModelInfo) -> Servable:
        assert self.hooks
        return HookedModel(info, None, self.hooks, self._settings)

    def compose(
        self,
        info: ModelInfo,
        runner: Runner,
        own_hooks: Hooks | None = None,
        text_tower: DormantTower | None = None,
    ) -> Servable:
        if self.is_a_model:
            return self.hook_as_model(info)
        servable: Servable = self._image_model(info, runner, text_tower)
        if info.task == "detection":
            servable = TiledModel(servable, self._reader)
        if info.platform == handler.PLATFORM:
            servable = HandlerModel(info, runner, self._settings)
        elif isinstance(runner, RemoteRunner) and runner.reads_payloads:
            servable = Relay(servable, runner)
        return self._with_hooks(servable, own_hooks)

    def pipeline(self, info: ModelInfo, models: Models, own_hooks: Hooks | None = None) -> Servable:
        def steps_with(*members: Member) -> Servable:
            steps = Steps(info, members, models, self._reader)
            return self._with_hooks(steps, own_hooks)

        return PipelineModel(steps_with, models)

    def _with_hooks(self, servable: Servable, own_hooks: Hooks | None) -> Servable:
        info = servable.info
        of_config = own_hooks or self._model_hooks.get(info.name) or self._model_hooks.get("")
        hooks = self.hooks or of_config
        return HookedModel(info, servable, hooks, self._settings) if hooks else servable

    def _image_model(self, info: ModelInfo, runner: Runner, own: DormantTower | None) -> ImageModel:
        if (tower := info.text_tower) and own:
            return TwoTowerModel(info, runner, self._reader, LocalEncoder(tower, own, runner))
        if tower and isinstance(runner, RemoteRunner) and not runner.reads_payloads:
            return TwoTowerModel(info, runner, self._reader, RemoteEncoder(tower, runner))
        return ImageModel(info, runner, self._reader)


async def config_hooks(
    path: Path | None, settings: ServerSettings, model_path: str | None
) -> Hooks | None:
    """Loads the hook class that a config file names. The caller must close it."""
    if not path:
        return None
    if settings.preprocess:
        raise StartupError(TWO_HOOKS)
    if (hooks := await in_daemon_thread(Hooks, path, model_path)).has("process"):
        await in_daemon_thread(hooks.close)
        raise StartupError(f"{path} has process, and so is a whole model: use --preprocess")
    return hooks
