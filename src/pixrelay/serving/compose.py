"""Chooses each model's kind of Servable, once. No other file asks which kind it has."""

from collections.abc import Sequence

from pixrelay.errors import TWO_HOOKS, StartupError, UnavailableError
from pixrelay.imaging.formats import import_decoders
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.model.config import has_hooks, hook_for
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol import handler
from pixrelay.serving.decoders import Decoders
from pixrelay.serving.handler_model import HandlerModel
from pixrelay.serving.hooked_model import HookedModel
from pixrelay.serving.hooks import Hooks
from pixrelay.serving.image_model import ImageModel
from pixrelay.serving.relay import Relay
from pixrelay.serving.servable import RemoteRunner, Runner, Servable
from pixrelay.settings import ServerSettings


class Composer:
    """Holds what a service's models share: the decoders, and the user's Preprocess classes."""

    def __init__(self, settings: ServerSettings) -> None:
        if settings.preprocess and has_hooks(settings):
            raise StartupError(TWO_HOOKS)
        self.hooks: Hooks | None = None  # of --preprocess
        self._model_hooks: dict[str, Hooks] = {}  # of the config; under "", for any other model
        self._is_loaded = not (settings.preprocess or settings.config)
        self._settings = settings
        self._preprocessor = Preprocessor(settings.max_pixels)
        self._decoders = Decoders()
        import_decoders()

    async def load_hooks(self, model_path: str | None, models: Sequence[str] = ()) -> None:
        """With the config's for `models`, whose files are not here."""
        if path := self._settings.preprocess:
            self.hooks = await in_daemon_thread(Hooks, path, model_path)
        for name in models:
            await self.load_model_hooks(name, None)
        self._is_loaded = True

    async def load_model_hooks(self, name: str, model_path: str | None) -> bool:
        """Whether the config gives this model a class."""
        if (path := hook_for(name, self._settings)) and name not in self._model_hooks:
            self._model_hooks[name] = await in_daemon_thread(Hooks, path, model_path)
            if self._model_hooks[name].has("process"):
                raise StartupError(f"{path} has process, and so is a whole model: use --preprocess")
        return bool(path)

    def check_loaded(self) -> None:
        if not self._is_loaded:
            raise UnavailableError("the Preprocess class is still loading")

    async def close(self) -> None:
        for hooks in filter(None, (self.hooks, *self._model_hooks.values())):
            await in_daemon_thread(hooks.close)

    def hook_as_model(self, info: ModelInfo) -> Servable | None:
        """None unless the class has `process`."""
        if self.hooks and self.hooks.has("process"):
            return HookedModel(info, None, self.hooks, self._settings)
        return None

    def compose(self, info: ModelInfo, runner: Runner) -> Servable:
        most = self._settings.max_images
        if whole := self.hook_as_model(info):
            return whole
        servable: Servable = ImageModel(info, runner, self._preprocessor, self._decoders, most)
        if info.platform == handler.PLATFORM:
            servable = HandlerModel(info, runner, self._settings)
        elif isinstance(runner, RemoteRunner) and runner.reads_payloads:
            servable = Relay(servable, runner)
        hooks = self.hooks or self._model_hooks.get(info.name) or self._model_hooks.get("")
        return HookedModel(info, servable, hooks, self._settings) if hooks else servable
