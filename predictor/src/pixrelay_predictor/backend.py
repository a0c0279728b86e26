"""The predictor's models, as the shared fronts see them."""

import logging
from dataclasses import replace
from pathlib import Path
from time import monotonic

from pixrelay.config import check_sections
from pixrelay.errors import BadInputError, StartupError, UnavailableError
from pixrelay.model_info import ModelInfo
from pixrelay.server.backend import Backend, Headers, Model, check_version, unknown_model
from pixrelay.server.call import Call
from pixrelay.server.hooks import Hooks
from pixrelay.settings import PredictorSettings
from pixrelay.tensors import Tensors
from pixrelay.user_code import hook_model, in_daemon_thread
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.loading import load_model
from pixrelay_predictor.sources import Kind, model_sources

log = logging.getLogger(__name__)


class LocalModel(Model):
    replaceable = False

    def __init__(self, info: ModelInfo, batcher: Batcher) -> None:
        self.info = info
        self._batcher = batcher

    def check_room(self) -> None:
        self._batcher.check_room()

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return self.info.max_batch_size or None

    async def infer(self, call: Call, inputs: Tensors) -> Tensors:
        return await self._batcher.run(call, inputs)


class HookModel(Model):
    """Stands in for the model when the user's `process` method is the model."""

    def __init__(self, name: str) -> None:
        self.info = ModelInfo(name, hooked=True, platform="python")

    def check_room(self) -> None:
        """It has no queue."""

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return None

    async def infer(self, call: Call, inputs: Tensors) -> Tensors:
        raise BadInputError("this model takes one input, which its process method reads")


class Predictor(Backend):
    def __init__(self, settings: PredictorSettings) -> None:
        self._settings = settings
        self._models: dict[str, Model | None] = {}  # None while it loads
        self._batchers: list[Batcher] = []
        self._hooks: Hooks | None = None
        self._given_name, self.model_path = hook_model(settings.model)
        # With a hook, --model may be any file, and only the loaded class can tell.
        if not settings.preprocess:
            self._models = dict.fromkeys(source.name for source in model_sources(settings))

    async def start(self, hooks: Hooks | None) -> None:
        settings, self._hooks = self._settings, hooks
        if hooks and hooks.has("process"):
            if settings.config or settings.labels or settings.model[1:]:
                raise StartupError(
                    "a Preprocess class with process is the whole model: "
                    "it takes no --config, --labels or second --model"
                )
            stem = Path(self.model_path or settings.preprocess or "").stem
            name = settings.model_name or self._given_name or stem
            self._models = {name: HookModel(name)}
            return
        sources = model_sources(settings)
        if hooks and any(source.kind is Kind.ARCHIVE for source in sources):
            raise StartupError("with an archive, --preprocess belongs on the transformer")
        self._models = dict.fromkeys(source.name for source in sources)
        check_sections(settings, list(self._models))
        for source in sources:
            log.info("loading %s from %s", source.name, source.spec)
            started = monotonic()
            loaded = await in_daemon_thread(load_model, source, settings)
            info = replace(loaded.info, hooked=loaded.info.hooked or hooks is not None)
            self._batchers.append(Batcher(loaded.engine, info, settings.max_queue_size))
            self._models[source.name] = LocalModel(info, self._batchers[-1])
            log.info("loaded %s on %s in %.1f s", info.name, info.platform, monotonic() - started)

    async def close(self) -> None:
        for batcher in self._batchers:
            await in_daemon_thread(batcher.close)

    def live(self) -> bool:
        runners = (*self._batchers, self._hooks)
        return all(r.longest_run() < self._settings.hang_timeout for r in runners if r)

    def ready(self) -> bool:
        return bool(self._models) and all(self._models.values()) and self.live()

    async def names(self, headers: Headers) -> list[str]:
        return list(self._models)

    async def model(self, name: str, version: str, headers: Headers) -> Model:
        if name not in self._models:
            raise unknown_model(name, list(self._models))
        if (model := self._models[name]) is None:
            raise UnavailableError(f"{name} is still loading; retry soon")
        check_version(model.info, version)
        return model


create = Predictor
