"""The registry that serves a repository, and follows it as --model-control says."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pixrelay import errors
from pixrelay.errors import StartupError
from pixrelay.model.config_file import check_sections
from pixrelay.process import malloc, metrics
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import forget_code_in
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.repository import Action, Index
from pixrelay.serving.registry import unknown_model
from pixrelay.settings import PredictorSettings
from pixrelay.stores import Entry, StoreError, StoreUnavailableError
from pixrelay.stores.places import open_store
from pixrelay_predictor.loading.version_specs import ModelConfig, version_spec
from pixrelay_predictor.registry.follower import Follower, public_reason
from pixrelay_predictor.registry.local import LocalRegistry
from pixrelay_predictor.registry.versions import LoadedVersion, Versions
from pixrelay_predictor.storage.copies import Copies, cache_of
from pixrelay_predictor.storage.layout import Listing, group_by_model

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_EVERY = 5.0
_RETRY_BUDGET = 60  # seconds that the whole start may spend waiting for the store
_WAIT_FOR_A_LISTING = 0.5  # short, since a readiness probe may ask for the index


class RepositoryRegistry(LocalRegistry):
    def __init__(self, settings: PredictorSettings) -> None:
        super().__init__(settings)
        self._store = open_store(str(settings.model_repository))
        self._copies = Copies(self._store, cache_of(settings))
        self._listings: dict[str, Listing] = {}
        self._followers: dict[str, Follower] = {}
        self._warnings: set[str] = set()
        self._one_load = asyncio.Lock()  # two at once would need the memory of both
        self._tasks: set[asyncio.Task[None]] = set()
        self._relisting: asyncio.Task[None] | None = None
        self._versions_by_copy: Counter[Path] = Counter()
        self._has_started = False
        self._is_reachable = True
        self._retry_budget = _RETRY_BUDGET
        if settings.model_control != "none":
            malloc.share_one_arena()  # or each load's threads would leave tens of megabytes behind

    async def start(self) -> None:
        settings = self._settings
        await self._composer.load_hooks(None)
        if self._composer.is_a_model:
            raise StartupError("a Preprocess class with process takes no --model-repository")
        names = [*await self._list()]
        if settings.model_control == "none":
            check_sections(settings, names)
        elif settings.model_control == "explicit" and "*" not in settings.load_model:
            for name in {*settings.load_model} - {*names}:
                raise StartupError(f"--load-model: {unknown_model(name, names)}")
            names = [*settings.load_model]
        # A pod that went ready without a model would let a rollout replace pods that serve it.
        for name in names:
            await self._follow(name)
            is_expected = self._listings[name].is_model or name in settings.load_model
            if settings.exit_on_error and is_expected and name not in self._models:
                hint = " (--exit-on-error false serves the other models)" * (len(names) > 1)
                raise StartupError(f"can't serve {name}: {self._followers[name].reason}{hint}")
        if not self._models:
            reasons = [f"{name}: {self._followers[name].reason}" for name in names]
            what = "; ".join(reasons) or "it has no NAME/VERSION/model.*"
            expects_models = settings.exit_on_error and settings.model_control == "poll"
            if names or expects_models or settings.model_control == "none":
                raise StartupError(f"no model of {self._store.address} can be served: {what}")
            log.info("no model is loaded yet")
        self._has_started = True
        if settings.model_control == "poll":
            self._in_background(self._poll())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await super().close()

    def ready(self) -> bool:
        return self._has_started and self.live()

    async def index(self, headers: Headers) -> Index:
        if self._settings.model_control == "explicit":
            if not self._relisting or self._relisting.done():
                self._relisting = self._in_background(self._list_if_reachable())
            await asyncio.wait([self._relisting], timeout=_WAIT_FOR_A_LISTING)
        return [
            entry
            for name in sorted({*self._listings, *self._models})
            for entry in self._follower(name).index(
                self._listings.get(name, Listing()), self._models.get(name)
            )
        ]

    async def control(self, action: Action, name: str, headers: Headers) -> None:
        if self._settings.model_control != "explicit":
            return await super().control(action, name, headers)
        if not self._has_started:
            raise errors.UnavailableError("the predictor is still starting; retry soon")
        try:
            if action == "load":
                await self._list()
            if name not in self._listings and (action == "load" or name not in self._models):
                raise unknown_model(name, [*self._listings])
            work = self._change(name, (), strict=True) if action == "load" else self._unload(name)
            await asyncio.shield(self._in_background(work))  # a caller may hang up
        except StoreError as error:
            raise errors.UnavailableError(public_reason(error)) from None
        except StartupError as error:
            raise errors.BadInputError(public_reason(error)) from None

    def _absent(self, name: str) -> errors.PixrelayError:
        if not self._has_started:
            return errors.UnavailableError("the models are still loading; retry soon")
        if name not in self._listings:
            return super()._absent(name)
        return errors.UnavailableError(f"{name} is not loaded; the repository's index says why")

    def _follower(self, name: str) -> Follower:
        if name not in self._followers:
            self._followers[name] = Follower(name, self._read, self._build_version)
        return self._followers[name]

    def _in_background(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _from_store(self, read: Callable[[], T]) -> T:
        """Retries only at the start. Later, the next poll or the caller of `load` does."""
        delay = 1
        while True:
            try:
                return await in_daemon_thread(read)
            except StoreUnavailableError as error:
                if self._has_started or not self._retry_budget:
                    raise
                delay = min(delay, self._retry_budget)
                log.warning("%s; retrying in %d s", error, delay)
            self._retry_budget -= delay
            await asyncio.sleep(delay)
            delay *= 2

    async def _read(self, file: Entry) -> bytes:
        return await self._from_store(lambda: b"".join(self._store.read(file)))

    async def _list(self) -> dict[str, Listing]:
        try:
            listings, warnings = group_by_model(await self._from_store(self._store.entries))
            # A volume that was unmounted looks like this, and must not unload every model.
            is_polling = self._settings.model_control == "poll" and self._models
            if is_polling and not any(listing.versions for listing in listings.values()):
                raise StoreError(f"{self._store.address} is empty")
        except StoreError as error:
            metrics.STORE_ERRORS.inc()
            if self._has_started and self._is_reachable:
                log.warning("%s; what is loaded keeps serving", error)
            self._is_reachable = False
            raise
        if not self._is_reachable:
            log.info("%s can be read again", self._store.address)
        self._is_reachable = True
        for warning in sorted(warnings - self._warnings):
            log.warning("%s", warning)
        self._listings, self._warnings = listings, warnings
        return listings

    async def _list_if_reachable(self) -> None:
        with suppress(StoreError):
            await self._list()

    async def _poll(self) -> None:
        """Acts on files once two listings in a row agree, so that no upload is read half done."""
        while True:
            await asyncio.sleep(_POLL_EVERY)
            with suppress(StoreError):
                before, now = self._listings, await self._list()
                for name in {*now, *self._followers}:
                    if not self._follower(name).lock.locked():
                        self._react_to(name, before.get(name), now.get(name))

    def _react_to(self, name: str, before: Listing | None, now: Listing | None) -> None:
        if before is now is None:
            self._in_background(self._unload(name))
        elif before and now and before.shared == now.shared:
            versions = {*before.versions, *now.versions}
            changing = [v for v in versions if before.versions.get(v) != now.versions.get(v)]
            self._in_background(self._follow(name, changing))

    async def _follow(self, name: str, changing: Collection[str] = ()) -> None:
        with suppress(StartupError):  # the follower has reported it
            await self._change(name, changing, strict=False)

    async def _change(self, name: str, changing: Collection[str], *, strict: bool) -> None:
        listing, follower = self._listings[name], self._follower(name)
        async with follower.lock:
            new = await follower.plan(listing, self._models.get(name), changing, strict=strict)
            if new != self._models.get(name):
                log.info("%s: %s", name, new)
                await self._replace(name, new)

    async def _unload(self, name: str) -> None:
        async with (follower := self._follower(name)).lock:
            follower.reset()
            if name in self._models:
                await self._replace(name, None)
                log.info("unloaded %s", name)

    async def _replace(self, name: str, new: Versions | None) -> None:
        old = self._models.get(name)
        has_same_versions = bool(new and old and old.loaded == new.loaded)
        del old  # or its weights would outlive the collection below
        await self._serve(name, new)
        if self._has_started and not has_same_versions:
            self.after_change()

    async def _build_version(
        self, name: str, version: str, listing: Listing, config: ModelConfig
    ) -> LoadedVersion:
        async with self._one_load:
            with ExitStack() as files:
                hold = partial(self._copies.hold, patience=0 if self._has_started else 60)
                copy = await in_daemon_thread(hold, listing.files_of(version), files)
                files.enter_context(self._using_code_in(copy))
                log.info("loading version %s of %s", version, name)
                try:
                    spec = await in_daemon_thread(
                        version_spec, copy, name, version, config, self._settings
                    )
                    files.enter_context(spec.held)
                    build = await self._load(spec)
                except Exception as error:
                    cause = (
                        str(error) if isinstance(error, StartupError) else errors.first_line(error)
                    )
                    raise StartupError(cause.replace(f"{copy}/", "")) from None
                build.held.push(files.pop_all())
                return build

    @contextmanager
    def _using_code_in(self, copy: Path) -> Iterator[None]:
        """After a change of the config alone, the old and new LoadedVersion share a copy."""
        self._versions_by_copy[copy] += 1
        try:
            yield
        finally:
            self._versions_by_copy -= Counter([copy])
            if copy not in self._versions_by_copy:
                forget_code_in(copy)
