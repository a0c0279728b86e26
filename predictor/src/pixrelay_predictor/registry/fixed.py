"""The registry for the models that the settings name, which stay for the life of the process."""

import logging
from contextlib import ExitStack
from pathlib import Path

from pixrelay.errors import PixrelayError, StartupError, UnavailableError
from pixrelay.model.config_file import check_sections, pipeline_names, section_names
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import hook_model
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.loading.digests import digest_of_files
from pixrelay_predictor.loading.memory import estimate
from pixrelay_predictor.loading.specs import model_specs, pipeline_spec, storage_path
from pixrelay_predictor.registry.local import LocalRegistry
from pixrelay_predictor.registry.opener import Opener, check_pipeline
from pixrelay_predictor.registry.versions import LoadedVersion, ModelMetadata, Versions
from pixrelay_predictor.storage.urls import has_urls, with_downloads

log = logging.getLogger(__name__)


class FixedRegistry(LocalRegistry):
    def __init__(self, settings: PredictorSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self._files = ExitStack()  # the downloads and conversions in the cache
        self._is_downloading = has_urls(settings)
        # With a hook, --model may be any file, and only the loaded class can tell.
        if not (settings.preprocess or self._is_downloading):
            names = [spec.name for spec in model_specs(settings)]
            self._models = dict.fromkeys([*names, *pipeline_names(settings)])

    async def start(self) -> None:
        settings = self._settings
        if self._is_downloading:
            settings = await in_daemon_thread(with_downloads, settings, self._files)
        given_name, model_path = hook_model(settings.model)
        await self._composer.load_hooks(model_path)
        if self._composer.is_a_model:
            await self._serve_hook(given_name, model_path)
            return
        specs = [*map(self._opener.completed, model_specs(settings))]
        if not (settings.model or storage_path()):
            log.info("neither --model nor STORAGE_URI is set, so the default model is served")
        pipelines = [*filter(None, (pipeline_spec(n, settings) for n in section_names(settings)))]
        names = [*(spec.name for spec in specs), *(spec.info.name for spec in pipelines)]
        self._models, self._is_downloading = dict.fromkeys(names), False
        check_sections(settings, names)
        for spec in specs:
            log.info("loading %s from %s", spec.name, spec.location)
            self._files.enter_context(spec.held)
            need = await in_daemon_thread(estimate, spec)
            self._opener.memory.check_named(spec.name, need)
            self._add(await self._opener.load(spec, need))
        # Nothing waits between adding and checking them, so no probe sees a bad one as ready.
        for each in [await self._opener.load_pipeline(p, self.for_pipelines) for p in pipelines]:
            self._add(each)
        for pipeline in pipelines:
            await check_pipeline(pipeline.info, self.for_pipelines)

    async def close(self) -> None:
        await super().close()
        self._files.close()

    def ready(self) -> bool:
        return bool(self._models) and all(self._models.values()) and self.live()

    def _absent(self, name: str) -> PixrelayError:
        if self._is_downloading:
            return UnavailableError("the model is still being downloaded; retry soon")
        return super()._absent(name)

    async def _serve_hook(self, given_name: str | None, model_path: str | None) -> None:
        settings = self._settings
        if settings.config or settings.labels or settings.model[1:]:
            raise StartupError(
                "a Preprocess class with process is the whole model: "
                "it takes no --config, --labels or second --model"
            )
        paths = [Path(path) for path in (model_path, settings.preprocess) if path]
        name = settings.model_name or given_name or paths[0].stem
        digest = await in_daemon_thread(digest_of_files, [*filter(Path.is_file, paths)][:1])
        info = ModelInfo(name, has_custom_io=True, platform="python", digest=digest)
        self._is_downloading = False
        self._add(LoadedVersion(self._composer.hook_as_model(info)))

    def _add(self, loaded: LoadedVersion) -> None:
        info = loaded.servable.info
        self._models[info.name] = Versions(
            ModelMetadata({info.version: info}), {info.version: loaded}
        )
