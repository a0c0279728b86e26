"""The predictor's models, each composed into a Servable when its description is first seen."""

import asyncio
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache

from pixrelay.errors import BadInputError, ModelError, NotFoundError, StartupError, UnavailableError
from pixrelay.model.config_file import hook_for, section_names, sections_for
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import FINGERPRINT, Headers
from pixrelay.protocol.repository import Action, Index
from pixrelay.resolver import overridden
from pixrelay.resolver.pipelines import pipeline_in
from pixrelay.serving.compose import Composer
from pixrelay.serving.members import Models, members_of
from pixrelay.serving.registry import Registry, unknown_model
from pixrelay.serving.servable import Servable
from pixrelay.settings import TransformerSettings
from pixrelay_transformer.description import Description, overrides_for
from pixrelay_transformer.endpoint import MAX_MODELS, Endpoint
from pixrelay_transformer.forwarding import Forwarding
from pixrelay_transformer.hop import Hop, RemoteModel, on_any
from pixrelay_transformer.pool import Pool


class RemoteRegistry(Registry):
    def __init__(self, settings: TransformerSettings, model_path: str | None = None) -> None:
        """`model_path` is for a hook's `load`, where the predictor runs on the same machine."""
        self._settings = settings
        self._model_path = model_path
        self._pool = Pool(settings)
        self._forwarding = Forwarding(settings)
        self._composer = Composer(settings)
        self._composed = lru_cache(MAX_MODELS)(self._compose)
        # A pipeline's models needn't be the one that --model-name offers to callers.
        self.for_pipelines = Models(self._describe, self._lease_member, bool(settings.preprocess))
        self._own_pipelines = {  # of our --config, where the predictor may be any server
            name: replace(info, has_custom_io=bool(settings.preprocess or hook_for(name, settings)))
            for name in section_names(settings)
            if (info := pipeline_in(name, sections_for(name, settings)))
        }
        self._maintenance: asyncio.Task[None] | None = None
        # Fail on a bad config at start-up, rather than on the first request.
        overridden(Facts(), overrides_for(settings.model_name or "", settings))

    async def start(self) -> None:
        await self._composer.load_hooks(self._model_path, ["", *section_names(self._settings)])
        self._maintenance = asyncio.create_task(self._pool.maintain())
        while not self._pool.ready():  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        if self._maintenance:
            self._maintenance.cancel()
        await self._pool.close()
        await self._composer.close()

    def ready(self) -> bool:
        return self._pool.ready()

    async def names(self, headers: Headers) -> list[str]:
        sent = self._forwarding.headers(headers)
        if name := self._settings.model_name:
            # We have no key, so let the predictor check the caller's.
            if not self._forwarding.keys.now():
                with suppress(NotFoundError, UnavailableError, ModelError, BadInputError):
                    await self._find(self._on_predictor(name), "", headers)
            return [name]
        names = await on_any(self._pool, "", lambda e: e.connection.names(sent)) or []
        return [*dict.fromkeys([*names, *self._own_pipelines])]

    async def lease(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        await self._check_serves(name, headers)
        model = await self._find(name, version, headers)
        # A pipeline that runs here starts again by itself when one of its models is replaced.
        runs_here = model.info.pipeline and not model.info.members
        return nullcontext(model if runs_here else RemoteModel(model, self._find))

    async def describe(self, name: str, version: str, headers: Headers) -> ModelInfo:
        await self._check_serves(name, headers)
        return await self._describe(name, version, headers)

    def must_load(self, name: str) -> bool:
        return self._pool.awaits_lazy_metadata(name)

    async def check_ready(self, name: str, version: str, headers: Headers) -> None:
        await self._check_serves(name, headers)
        if name in self._own_pipelines:
            info = await self._describe(name, version, headers)
            await members_of(info, self.for_pipelines, headers)
            return
        sent = self._forwarding.headers(headers)
        await on_any(self._pool, name, lambda e: e.check_ready(name, version, sent))

    async def index(self, headers: Headers) -> Index | None:
        sent = self._forwarding.headers(headers)

        async def ask(endpoint: Endpoint) -> Index | None:
            is_ours = await endpoint.has_repository_calls(sent)
            return await endpoint.connection.index(sent) if is_ours else None

        return None if self._settings.model_name else await on_any(self._pool, "", ask)

    async def control(self, action: Action, name: str, headers: Headers) -> None:
        """Loads or unloads the model on one predictor only."""
        await self._check_serves(name, headers)
        sent = self._forwarding.headers(headers)

        async def send(endpoint: Endpoint) -> None:
            if not await endpoint.has_repository_calls(sent):
                await Registry.control(self, action, name, headers)
            await endpoint.connection.control(action, name, sent)
            endpoint.forget(name)

        await on_any(self._pool, name, send)

    def _on_predictor(self, name: str) -> str:
        """The model itself, or the detector of a pipeline that only we know."""
        own = self._own_pipelines.get(name)
        return own.pipeline.members[0][0] if own and own.pipeline else name

    async def _check_serves(self, name: str, headers: Headers) -> None:
        self._composer.check_loaded()
        if self._settings.model_name not in (None, name):
            raise unknown_model(name, await self.names(headers))

    async def _describe(self, name: str, version: str, headers: Headers) -> ModelInfo:
        if info := self._own_pipelines.get(name):
            info.check_version(version)
            return info
        return (await self._choose(name, version, headers, draws=False)).info

    async def _lease_member(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        """Not a RemoteModel: if one of its models is replaced, the whole pipeline starts again."""
        return nullcontext(await self._find(name, version, headers))

    async def _find(self, name: str, version: str, headers: Headers) -> Servable:
        if name in self._own_pipelines:
            return self._composed(await self._describe(name, version, headers))
        # A caller that sends a fingerprint has prepared for the version that `describe` gives.
        draws = FINGERPRINT not in headers
        return self._composed(await self._choose(name, version, headers, draws=draws))

    async def _choose(
        self, name: str, version: str, headers: Headers, *, draws: bool
    ) -> Description:
        sent = self._forwarding.headers(headers)
        await self._pool.locate(name, sent)
        return await on_any(self._pool, name, lambda e: e.choose(name, version, sent, draws=draws))

    def _compose(self, model: Description | ModelInfo) -> Servable:
        try:
            if isinstance(model, ModelInfo):
                return self._composer.pipeline(model, self.for_pipelines)
            if model.info.pipeline and not model.reads_payloads:
                return self._composer.pipeline(model.info, self.for_pipelines)
            hop = Hop(self._pool, model, self._forwarding, self._settings.input_name)
            return self._composer.compose(model.info, hop)
        except StartupError as error:
            raise UnavailableError(str(error)) from None


create = RemoteRegistry
