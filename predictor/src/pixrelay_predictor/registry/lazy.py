"""The registry for --model-control lazy: a model is loaded by its first request.

Until a model is asked for, it costs only its entries in the listing. Its metadata needs a download
and a conversion, but the model isn't kept in memory for that.
`load_admission.py` chooses what to evict.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from time import monotonic

from pixrelay.errors import PixrelayError, UnavailableError
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import FINGERPRINT, Headers
from pixrelay.protocol.repository import LAZY_LOADING
from pixrelay.serving.registry import unknown_model
from pixrelay.serving.servable import Servable
from pixrelay_predictor.registry import metrics
from pixrelay_predictor.registry.follower import Follower
from pixrelay_predictor.registry.repository import RepositoryRegistry
from pixrelay_predictor.registry.versions import ModelMetadata

log = logging.getLogger(__name__)

_WAIT_FOR_PINNED = 120.0  # seconds; then the predictor reports ready while they keep loading


class LazyRegistry(RepositoryRegistry):
    extensions = (LAZY_LOADING,)

    async def names(self, headers: Headers) -> list[str]:
        return self._names()

    def must_load(self, name: str) -> bool:
        return name not in self._models and name in self._listings.models

    async def lease(
        self, name: str, version: str, headers: Headers
    ) -> AbstractContextManager[Servable]:
        if name not in self._models:
            await self._bring_in(name, version)
        versions = self._versions(name)
        loaded = versions.choose(version, headers.get(FINGERPRINT))
        self._followers[name].demand.note(monotonic())
        return loaded

    async def describe(self, name: str, version: str, headers: Headers) -> ModelInfo:
        if name in self._models:
            return await super().describe(name, version, headers)
        follower = self._known(name)
        async with self._deadline(name):
            with follower.awaited():
                return (await self._metadata(follower)).of(version)

    async def check_ready(self, name: str, version: str, headers: Headers) -> None:
        """An untried model counts as ready. Probes are unauthenticated, so they start no load."""
        if name in self._models:
            await super().check_ready(name, version, headers)
            return
        follower = self._known(name)
        if version:
            follower.follow(self._listings.folder(name))
            async with self._deadline(name):
                is_ready = version in await follower.expected_versions()
        else:
            is_ready = bool(self._listings.models[name].versions) and not follower.is_broken
        if not is_ready:
            raise self._absent(name)

    async def _check_members(self, pipeline: ModelInfo, headers: Headers) -> None:
        """Describing them might start a conversion."""
        for name, version in pipeline.pipeline.members if pipeline.pipeline else ():
            if name not in self._listings.models:
                raise UnavailableError(f"the pipeline's model {name} has gone")
            await self.check_ready(name, version, headers)

    @asynccontextmanager
    async def _deadline(self, name: str) -> AsyncIterator[None]:
        """Applies the request timeout to metadata and readiness calls, which have no deadline."""
        try:
            async with asyncio.timeout(self._settings.request_timeout):
                yield
        except TimeoutError:
            raise UnavailableError(f"{name} is still being prepared; retry soon") from None

    async def _bring_in(self, name: str, version: str) -> None:
        follower, started = self._known(name), monotonic()
        try:
            with follower.awaited():
                # First, so that nothing is evicted for a version that isn't there or is broken.
                (await self._metadata(follower)).main.check_version(version)
                follower.wake()
                await follower.until(lambda: follower.is_serving or follower.is_done)
        finally:
            metrics.WAITED.observe(monotonic() - started)

    async def _metadata(self, follower: Follower) -> ModelMetadata:
        follower.follow(self._listings.folder(follower.name))
        await follower.until(
            lambda: (
                follower.is_done
                or (follower.metadata and (follower.is_at_rest or follower.is_awake))
            )
        )
        if not follower.metadata:
            raise self._absent(follower.name)
        return follower.metadata

    async def _member(self, name: str, version: str) -> ModelInfo:
        """A pipeline's models are only described, and each is loaded when a request needs it."""
        follower = self._on_demand(name)
        with follower.awaited():
            return (await self._metadata(follower)).of(version)

    def _known(self, name: str) -> Follower:
        if not self._has_started or name not in self._listings.models:
            raise self._absent(name)
        return self._on_demand(name)

    def _on_demand(self, name: str) -> Follower:
        return self._follower(name, is_on_demand=not self._is_pinned(name))

    def _names(self) -> list[str]:
        listed = (name for name, listing in self._listings.models.items() if listing.versions)
        return sorted({*listed, *self._models})

    def _absent(self, name: str) -> PixrelayError:
        if self._has_started and name not in self._listings.models:
            return unknown_model(name, self._names())
        return super()._absent(name)

    def _is_pinned(self, name: str) -> bool:
        return name in self._settings.load_model or "*" in self._settings.load_model

    def _evictable(self, name: str) -> Follower | None:
        return None if self._is_pinned(name) else self._followers.get(name)

    async def _load_at_start(self) -> None:
        settings, models = self._settings, self._listings.models
        if settings.exit_on_error and not self._names():
            raise self._nothing_to_serve([])
        for name in {*settings.load_model} - {*models, "*"}:
            log.warning("--load-model: there is no model named %r yet", name)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_PINNED):
                await asyncio.gather(*map(self._followed, filter(self._is_pinned, models)))
        log.info("%d models, which are loaded by their first requests", len(self._names()))

    def _follow_all(self) -> None:
        """Updates pinned, active and failing models. The others catch up on their next request."""
        for name in self._listings.models:
            follower = self._follower(name) if self._is_pinned(name) else self._followers.get(name)
            if follower and (follower.is_active or follower.report.problems):
                follower.follow(self._listings.folder(name))
