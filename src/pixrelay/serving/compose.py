"""Chooses each model's kind of Servable, once. No other file asks which kind it has."""

from pixrelay.errors import UnavailableError
from pixrelay.imaging.formats import import_decoders
from pixrelay.imaging.preprocess import Preprocessor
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
    """Holds what a service's models share: the decoders, and the user's Preprocess class."""

    def __init__(self, settings: ServerSettings) -> None:
        self.hooks: Hooks | None = None
        self._settings = settings
        self._preprocessor = Preprocessor(settings.max_pixels)
        self._decoders = Decoders()
        import_decoders()

    async def load_hooks(self, model_path: str | None) -> None:
        if path := self._settings.preprocess:
            self.hooks = await in_daemon_thread(Hooks, path, model_path)

    def check_loaded(self) -> None:
        if self._settings.preprocess and not self.hooks:
            raise UnavailableError("the Preprocess class is still loading")

    async def close(self) -> None:
        if self.hooks:
            await in_daemon_thread(self.hooks.close)

    def hook_as_model(self, info: ModelInfo) -> Servable | None:
        """None unless the class has `process`."""
        if self.hooks and self.hooks.has("process"):
            return HookedModel(info, None, self.hooks, self._settings.max_images)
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
        return HookedModel(info, servable, self.hooks, most) if self.hooks else servable
