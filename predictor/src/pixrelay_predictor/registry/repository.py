"""The registry that serves a repository, and follows it as --model-control says."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress

from pixrelay import errors
from pixrelay.errors import StartupError
from pixrelay.model.config_file import check_sections, pipeline_names
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.repository import UNAVAILABLE, UNLOADED, Action, Index
from pixrelay.resolver.pipelines import Member
from pixrelay.serving.registry import unknown_model
from pixrelay.settings import PredictorSettings
from pixrelay.stores import PATIENCE, Entry, StoreError, StoreUnavailableError, retried
from pixrelay.stores.places import open_store
from pixrelay_predictor.registry.capabilities import capabilities_of_pipeline
from pixrelay_predictor.registry.faults import WHOLE_MODEL, public_reason
from pixrelay_predictor.registry.follower import Follower
from pixrelay_predictor.registry.listings import Listings
from pixrelay_predictor.registry.load_admission import LoadAdmission
from pixrelay_predictor.registry.local import LocalRegistry
from pixrelay_predictor.registry.opener import Opener, check_pipeline
from pixrelay_predictor.registry.version_loader import Job, JobResult, VersionLoader
from pixrelay_predictor.registry.versions import Versions
from pixrelay_predictor.spec import PipelineSpec
from pixrelay_predictor.storage.copies import Copies, cache_of

log = logging.getLogger(__name__)

POLL_EVERY = 5.0
_WAIT_FOR_A_LISTING = 0.5  # short, since a readiness probe may ask for the index


class RepositoryRegistry(LocalRegistry):
    def __init__(self, settings: PredictorSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self._store = open_store(str(settings.model_repository))
        self._is_polled = settings.model_control in ("poll", "lazy")
        pipelines = pipeline_names(settings)
        self._listings = Listings(self._store, is_polled=self._is_polled, pipelines=pipelines)
        admission = LoadAdmission(opener.memory, self._evictable, settings.max_loaded_models)
        copies = Copies(self._store, cache_of(settings))
        self._loader = VersionLoader(settings, copies, opener, admission, self._run_pipeline_job)
        self._checking: list[str] = []  # the pipelines that wait for their models
        self._followers: dict[str, Follower] = {}
        # Serialises each model's load and unload calls.
        self._calls: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[None]] = set()
        self._relisting: asyncio.Task[None] | None = None
        self._has_started = False
        self.patience = PATIENCE

    async def start(self) -> None:
        await self._composer.load_hooks(None)
        if self._composer.is_a_model:
            raise StartupError("a Preprocess class with process takes no --model-repository")
        await self._listings.refresh(PATIENCE)
        await self._load_at_start()
        self._has_started = True
        self.patience = PATIENCE if self._is_polled else 0  # an API caller can't wait for retries
        if self._is_polled:
            self.in_background(self._poll())

    async def close(self) -> None:
        self._has_started = False
        for task in self._tasks:
            task.cancel()
        for follower in (followers := [*self._followers.values()]):
            follower.close()
        for follower in followers:
            await follower.drained()
        await super().close()

    def ready(self) -> bool:
        return self._has_started and self.live()

    async def index(self, headers: Headers) -> Index:
        if self._settings.model_control == "explicit":
            if not self._relisting or self._relisting.done():
                self._relisting = self.in_background(self._list_if_reachable())
            await asyncio.wait([self._relisting], timeout=_WAIT_FOR_A_LISTING)
        entries: Index = []
        for name in sorted({*self._listings.models, *self._models}):
            versions = self._listings.folder(name).listing.versions
            if follower := self._followers.get(name):
                entries += follower.index(versions)
            else:
                about = {"name": name, "state": UNAVAILABLE, "reason": UNLOADED}
                entries += [about | {"version": v} for v in sorted(versions, key=int)] or [about]
        return entries

    async def control(self, action: Action, name: str, headers: Headers) -> None:
        if self._settings.model_control != "explicit":
            return await super().control(action, name, headers)
        if not self._has_started:
            raise errors.UnavailableError("the predictor is still starting; retry soon")
        try:
            if action == "load":
                await self._listings.refresh()
            if name not in self._listings and (action == "load" or name not in self._models):
                raise unknown_model(name, [*self._listings.models])
            work = self._load(name) if action == "load" else self._unload(name)
            await asyncio.shield(self.in_background(work))  # a caller may hang up
        except StoreError as error:
            raise errors.UnavailableError(public_reason(error)) from None
        except StartupError as error:
            raise errors.BadInputError(public_reason(error)) from None

    # What a follower needs of its host.

    def read(self, file: Entry) -> bytes:
        """For a model that is serving, the next poll is soon enough for a retry."""
        patience = 0 if file.path.partition("/")[0] in self._models else self.patience
        return retried(lambda: b"".join(self._store.read(file)), patience)

    async def run_job(self, job: Job) -> JobResult:
        try:
            return await self._loader.run_job(job)
        except StoreUnavailableError:
            if not self._has_started:  # during start-up, wait out a store's outage only once
                self.patience = 0
            raise

    def publish(self, name: str, versions: Versions | None) -> None:
        if versions:
            self._models[name] = versions
        else:
            del self._models[name]

    def tidy(self, name: str) -> None:
        if self._has_started and not self._evictable(name):  # this briefly blocks the event loop
            self.after_change()

    def in_background(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_pipeline_job(self, spec: PipelineSpec, job: Job) -> JobResult:
        """A pipeline takes no memory of its own, so it counts against no limit."""
        _, second = await self._check_pipeline(spec.info)
        capabilities = capabilities_of_pipeline(spec, second.info)
        if not job.compiles:
            return JobResult(self._opener.as_served(spec.info, spec), capabilities, None)
        loaded = await self._opener.load_pipeline(spec, self.for_pipelines)
        return JobResult(loaded.servable.info, capabilities, loaded)

    async def _check_pipeline(self, info: ModelInfo) -> tuple[Member, Member]:
        self._checking.append(info.name)
        try:
            models = self.for_pipelines._replace(describe=self._describe_member)
            return await check_pipeline(info, models)
        finally:
            self._checking.remove(info.name)

    async def _describe_member(self, name: str, version: str, headers: Headers) -> ModelInfo:
        if name in self._checking:  # two that name each other would wait for ever
            raise errors.UnavailableError(f"{name} is a pipeline itself")
        if name not in self._listings.models:
            raise unknown_model(name, [*self._listings.models])
        return await self._member(name, version)

    async def _member(self, name: str, version: str) -> ModelInfo:
        """Loads the model if need be, as Triton loads those of an ensemble."""
        if name not in self._models:
            await self._followed(name)
        if not (versions := self._models.get(name)):
            raise errors.UnavailableError(f"{name} can't be loaded")
        return versions.metadata.of(version)

    async def _load_at_start(self) -> None:
        settings, names = self._settings, [*self._listings.models]
        if settings.model_control == "none":
            check_sections(settings, names)
        elif settings.model_control == "explicit" and "*" not in settings.load_model:
            for name in {*settings.load_model} - {*names}:
                raise StartupError(f"--load-model: {unknown_model(name, names)}")
            names = [*settings.load_model]
        # A pod that went ready without a model would let a rollout replace pods that serve it.
        for name in names:
            report = (await self._followed(name)).report
            is_expected = self._listings.models[name].is_model or name in settings.load_model
            if settings.exit_on_error and is_expected and name not in self._models:
                hint = " (--exit-on-error false serves the other models)" if names[1:] else ""
                raise StartupError(f"can't serve {name}: {report}{hint}")
        if not self._models:
            expects_models = settings.exit_on_error and settings.model_control == "poll"
            if names or expects_models or settings.model_control == "none":
                raise self._nothing_to_serve([f"{n}: {self._followers[n].report}" for n in names])
            log.info("no model is loaded yet")

    def _nothing_to_serve(self, reasons: list[str]) -> StartupError:
        what = "; ".join(reasons) or "it has no NAME/VERSION/model.*"
        return StartupError(f"no model of {self._store.address} can be served: {what}")

    def _absent(self, name: str) -> errors.PixrelayError:
        if not self._has_started:
            return errors.UnavailableError("the models are still loading; retry soon")
        if name not in self._listings.models:
            return super()._absent(name)
        return errors.UnavailableError(f"{name} is not loaded; the repository's index says why")

    def _evictable(self, name: str) -> Follower | None:
        return None

    def _follower(self, name: str, *, is_on_demand: bool = False) -> Follower:
        if name not in self._followers:
            self._followers[name] = Follower(name, self, is_on_demand=is_on_demand)
        return self._followers[name]

    async def _followed(self, name: str, *, is_explicit: bool = False) -> Follower:
        follower = self._follower(name)
        follower.follow(self._listings.folder(name), is_explicit=is_explicit)
        await follower.until(lambda: follower.is_at_rest)
        return follower

    async def _list_if_reachable(self) -> None:
        with suppress(StoreError):
            await self._listings.refresh()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_EVERY)
            try:
                await self.poll()
            except Exception:  # or the predictor would never see another change
                log.exception("a poll of the repository failed")

    async def poll(self) -> None:
        """Files count once two listings in a row agree, so that no upload is read half done."""
        try:
            await self._listings.refresh()
        except StoreError:
            return
        for name in [name for name in self._followers if name not in self._listings]:
            self._drop(name)
        self._follow_all()

    def _follow_all(self) -> None:
        for name in self._listings.models:
            self._follower(name).follow(self._listings.folder(name))

    async def _load(self, name: str) -> None:
        async with self._calls[name]:
            follower = await self._followed(name, is_explicit=True)
            await follower.drained()
            if WHOLE_MODEL in (problems := follower.report.problems):
                raise next(iter(problems.values()))  # a version's error comes before the model's
            # A pipeline that is loaded already may have lost one of its models since.
            for info in follower.metadata.infos.values() if follower.metadata else ():
                if info.pipeline:
                    await self._check_pipeline(info)

    async def _unload(self, name: str) -> None:
        async with self._calls[name]:
            if name in self._followers:
                await self._drop(name).drained()

    def _drop(self, name: str) -> Follower:
        if (follower := self._followers.pop(name)).is_serving:
            log.info("unloading %s", name)
        follower.close()
        return follower
