"""Brings the loaded versions of one model in line with the repository."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from time import monotonic

from pixrelay.errors import StartupError, redact
from pixrelay.model.labels import text_of
from pixrelay.process import metrics
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.repository import LOADING, READY, UNAVAILABLE, Index
from pixrelay_predictor.registry.version import ModelConfig, read_model_config
from pixrelay_predictor.registry.versions import LoadedVersion, Versions
from pixrelay_predictor.storage import Entry, StoreError
from pixrelay_predictor.storage.layout import CONFIG, TRITON_CONFIG, Listing

log = logging.getLogger(__name__)

Builder = Callable[[str, str, Listing, ModelConfig], Awaitable[LoadedVersion]]
_WHOLE_MODEL = ""  # in place of a version, for a fault in the model's config
_URL_OR_PATH = re.compile(r"\b\w+://\S+|(?<![\w.)\]])/[^\s'\",]+")
_LARGEST_CONFIG = 16 << 20
_RETRY_AFTER = 600.0  # a lack of memory, or a hub that is down, passes by itself


@dataclass(frozen=True)
class _Fault:
    reason: str  # for the log
    public_reason: str  # for callers
    made_from: object  # it is tried again when this changes; None: the next time in any case
    since: float = field(default_factory=monotonic, compare=False)


@dataclass
class Follower:
    name: str
    read: Callable[[Entry], Awaitable[bytes]]  # from the store
    build: Builder
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # held through a change
    _faults: dict[str, _Fault] = field(default_factory=dict)
    _config: tuple[object, ModelConfig] | None = None  # with its cache key
    _configs_with_content: set[str] = field(default_factory=set)
    _loading: str | None = None

    async def plan(
        self,
        listing: Listing,
        serving: Versions | None,
        unsettled: Collection[str],
        *,
        strict: bool,
    ) -> Versions:
        """What should serve, all of it loaded and warm. Raises StartupError if nothing may change.

        `unsettled` versions are still being written or deleted. With `strict`, any fault raises.
        """
        self._faults = {
            version: fault
            for version, fault in self._faults.items()
            if version in (_WHOLE_MODEL, *listing.versions) and not strict
        }
        old = serving.loaded if serving else {}
        builds: dict[str, LoadedVersion] = {}

        async def add(version: str) -> None:
            if version in listing.versions and version not in (*builds, *unsettled):
                try:
                    if build := await self._loaded(version, listing, config, old.get(version)):
                        builds[version] = build
                except StartupError:
                    if strict:
                        raise
            if version in old and (version in listing.versions or version in unsettled):
                builds.setdefault(version, old[version])

        try:
            config = await self._read_config(listing)
            wanted = [*config.triton.policy.specific, *(v for v, s in config.traffic.items() if s)]
            required, problem = wanted, "nothing changes until version {} can be loaded"
            if not (serving or strict):  # there is nothing to fall back on
                largest = max(config.traffic.values(), default=0)
                required = [v for v, share in config.traffic.items() if share == largest]
                problem = "version {} has the largest share of the traffic, and can't be loaded"

            def may_load(version: str) -> bool:
                is_there = version in listing.versions and version not in unsettled
                return is_there and not self._has_failed(version, listing, config)

            # Check versions that are known to be broken first, so that we don't load the others
            # and then roll back.
            for version in sorted(required, key=may_load):
                await add(version)
                if version not in builds:
                    raise StartupError(problem.format(version))
            for version in config.triton.policy.specific:
                await add(version)
            latest = 0
            for version in sorted({*listing.versions, *old}, key=int, reverse=True):
                if (
                    is_latest := latest != config.triton.policy.latest
                ) or version in config.traffic:
                    await add(version)
                    latest += is_latest and version in builds
            versions = self._with_traffic(builds, config)
        except BaseException as error:
            await asyncio.gather(*(b.close() for b in builds.values() if b not in old.values()))
            if isinstance(error, StartupError):
                self._report(_WHOLE_MODEL, error, None)
            raise
        else:
            self._faults.pop(_WHOLE_MODEL, None)
            return versions
        finally:
            metrics.REPOSITORY_FAULTS.labels(self.name).set(len(self._faults))

    def reset(self) -> None:
        """After an unload, the model is loaded as it would be by a new predictor."""
        self._config = None
        self._configs_with_content.clear()
        self._faults.clear()
        metrics.REPOSITORY_FAULTS.labels(self.name).set(0)

    @property
    def reason(self) -> str:
        """Why it serves nothing."""
        return "; ".join(fault.reason for fault in self._faults.values())

    def index(self, listing: Listing, serving: Versions | None) -> Index:
        loaded, entries = serving.loaded if serving else {}, []
        for version in sorted({*listing.versions, *loaded}, key=int) or [_WHOLE_MODEL]:
            state = READY if version in loaded else UNAVAILABLE
            if version == self._loading and state != READY:
                state = LOADING
            fault = self._faults.get(version) or self._faults.get(_WHOLE_MODEL)
            reason = fault.public_reason if fault else "unloaded" * (state == UNAVAILABLE)
            entry = {"name": self.name, "version": version, "state": state, "reason": reason}
            entries.append({key: text for key, text in entry.items() if text})
        return entries

    def _with_traffic(self, builds: dict[str, LoadedVersion], config: ModelConfig) -> Versions:
        if not builds:
            raise StartupError(
                "no version can be loaded"
                if self._faults.keys() - {_WHOLE_MODEL}
                else "it has no version"
            )
        shares = config.traffic or {max(builds, key=int): 100}
        traffic = {v: share for v, share in shares.items() if share and v in builds}
        largest = max(traffic, key=traffic.__getitem__)
        for version, share in shares.items():
            if share and version not in builds:
                log.warning(
                    "%s: version %s's share goes to version %s", self.name, version, largest
                )
                traffic[largest] += share
        return Versions(builds, traffic)

    async def _read_config(self, listing: Listing) -> ModelConfig:
        # Whether an empty file is accepted depends on the number of versions.
        key = listing.shared, len(listing.versions) > 1
        if not self._config or self._config[0] != key:
            pbtxt = await self._config_text(listing.shared, f"{self.name}/{TRITON_CONFIG}")
            yaml = await self._config_text(listing.shared, f"{self.name}/{CONFIG}")
            config = await in_daemon_thread(read_model_config, self.name, listing, pbtxt, yaml)
            self._config = key, config
            if ignored := ", ".join(config.triton.ignored):
                log.info("%s/%s: these are ignored: %s", self.name, TRITON_CONFIG, ignored)
        return self._config[1]

    async def _config_text(self, files: list[Entry], path: str) -> str:
        """Refuses a config that has lost its content, as a failed upload leaves it."""
        if not (file := next((each for each in files if each.path == path), None)):
            return ""
        if file.size > _LARGEST_CONFIG:
            raise StartupError(f"{path} is too large for a config")
        if (text := text_of(await self.read(file), path)).strip():
            self._configs_with_content.add(path)
        elif path in self._configs_with_content:
            raise StartupError(
                f"{path} has become empty; restore it, or delete it for the defaults"
            )
        return text

    async def _loaded(
        self, version: str, listing: Listing, config: ModelConfig, old: LoadedVersion | None
    ) -> LoadedVersion | None:
        made_from = _made_from(version, listing, config)
        if old and old.made_from == made_from:
            self._faults.pop(version, None)
            return old
        if self._has_failed(version, listing, config):
            return None
        self._loading = version
        try:
            await self._config_text(listing.versions[version], f"{self.name}/{version}/{CONFIG}")
            build = await self.build(self.name, version, listing, config)
        except StartupError as error:
            self._report(version, error, None if isinstance(error, StoreError) else made_from)
            raise
        finally:
            self._loading = None
        self._faults.pop(version, None)
        build.made_from = made_from
        return build

    def _has_failed(self, version: str, listing: Listing, config: ModelConfig) -> bool:
        """Lately, and from the same files."""
        fault = self._faults.get(version)
        if not fault or monotonic() > fault.since + _RETRY_AFTER:
            return False
        return fault.made_from == _made_from(version, listing, config)

    def _report(self, version: str, error: StartupError, made_from: object) -> None:
        fault = _Fault(str(error), public_reason(error), made_from)
        if self._faults.get(version) != fault:
            log.error("%s: %s", f"{self.name}/{version}".rstrip("/"), error)
        self._faults[version] = fault


def public_reason(error: StartupError) -> str:
    """The error as callers may see it: without addresses, buckets or absolute paths."""
    if isinstance(error, StoreError):
        return "the repository could not be read or copied; the predictor's log has the cause"
    return redact(_URL_OR_PATH.sub("<hidden>", str(error)))


def _made_from(version: str, listing: Listing, config: ModelConfig) -> object:
    return listing.files_of(version), config.of_builds
