"""Brings the loaded versions of one model in line with the repository."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from time import monotonic

from pixrelay.errors import StartupError, redact
from pixrelay.model.text_files import text_of
from pixrelay.process import metrics
from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.repository import LOADING, READY, UNAVAILABLE, Index
from pixrelay.stores import Entry, StoreError
from pixrelay_predictor.loading.version_specs import ModelConfig, read_model_config
from pixrelay_predictor.registry.versions import LoadedVersion, Versions
from pixrelay_predictor.storage.layout import CONFIG, TRITON_CONFIG, Listing

log = logging.getLogger(__name__)

_WHOLE_MODEL = ""  # in place of a version, for a fault in the model's config
_URL_OR_PATH = re.compile(r"\b\w+://\S+|(?<![\w.)\]])/[^\s'\",]+")
_LARGEST_CONFIG = 16 << 20
_RETRY_AFTER = 600.0  # some faults, such as a lack of memory, end without a change of files


@dataclass(frozen=True)
class _Fault:
    reason: str  # for the log
    public_reason: str  # for callers
    made_from: object  # the load is retried when this changes, or at once if it is None
    since: float = field(default_factory=monotonic, compare=False)


@dataclass
class Follower:
    name: str
    read: Callable[[Entry], Awaitable[bytes]]  # from the store
    load: Callable[[str, str, Listing, ModelConfig], Awaitable[LoadedVersion]]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # one change at a time
    _faults: dict[str, _Fault] = field(default_factory=dict)
    _config: tuple[object, ModelConfig] | None = None  # with its cache key
    _configs_with_content: set[str] = field(default_factory=set)
    _loading: str | None = None

    async def plan(
        self,
        listing: Listing,
        serving: Versions | None,
        changing: Collection[str],
        *,
        strict: bool,
    ) -> Versions:
        """Loads and returns what should serve. Raises StartupError if nothing may change.

        `changing` versions are still being written or deleted. With `strict`, every fault raises.
        """
        self._faults = {
            version: fault
            for version, fault in self._faults.items()
            if version in (_WHOLE_MODEL, *listing.versions) and not strict
        }
        old = serving.loaded if serving else {}
        loaded: dict[str, LoadedVersion] = {}

        async def add(version: str) -> None:
            """Loads the version if it must and can. Otherwise, keeps the one that is serving."""
            if version in listing.versions and version not in (*loaded, *changing):
                with nullcontext() if strict else suppress(StartupError):
                    if new := await self._load(version, listing, config, old.get(version)):
                        loaded[version] = new
            if version in old and (version in listing.versions or version in changing):
                loaded.setdefault(version, old[version])

        try:
            config = await self._read_config(listing)
            policy = config.triton.policy
            if serving or strict:
                required = [*policy.specific, *(v for v, share in config.traffic.items() if share)]
                problem = "nothing changes until version {} can be loaded"
            else:  # there are no old shares to keep, so a broken canary is left out
                largest = max(config.traffic.values(), default=0)
                required = [v for v, share in config.traffic.items() if share == largest]
                problem = "version {} has the largest share of the traffic, and can't be loaded"

            def may_load(version: str) -> bool:
                is_there = version in listing.versions and version not in changing
                return is_there and not self._has_failed(version, listing, config)

            # Check versions that are known to be broken first, so that we don't load the others
            # and then roll back.
            for version in sorted(required, key=may_load):
                await add(version)
                if version not in loaded:
                    raise StartupError(problem.format(version))
            for version in policy.specific:
                await add(version)
            latest = 0
            for version in sorted({*listing.versions, *old}, key=int, reverse=True):
                is_latest = latest != policy.latest
                if is_latest or version in config.traffic:
                    await add(version)
                    latest += is_latest and version in loaded
            versions = self._with_traffic(loaded, config)
        except BaseException as error:
            await asyncio.gather(*(b.close() for b in loaded.values() if b not in old.values()))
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
        """Why the model isn't being served, for the log."""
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

    def _with_traffic(self, loaded: dict[str, LoadedVersion], config: ModelConfig) -> Versions:
        if not loaded:
            has_failed = self._faults.keys() - {_WHOLE_MODEL}
            raise StartupError("no version can be loaded" if has_failed else "it has no version")
        shares = config.traffic or {max(loaded, key=int): 100}
        traffic = {v: share for v, share in shares.items() if share and v in loaded}
        largest = max(traffic, key=traffic.__getitem__)
        for version, share in shares.items():
            if share and version not in loaded:
                log.warning("%s/%s: its share goes to version %s", self.name, version, largest)
                traffic[largest] += share
        return Versions(loaded, traffic)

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
            raise StartupError(f"{path} has become empty; restore it or delete it")
        return text

    async def _load(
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
            loaded = await self.load(self.name, version, listing, config)
        except StartupError as error:
            self._report(version, error, None if isinstance(error, StoreError) else made_from)
            raise
        finally:
            self._loading = None
        self._faults.pop(version, None)
        loaded.made_from = made_from
        return loaded

    def _has_failed(self, version: str, listing: Listing, config: ModelConfig) -> bool:
        """Whether loading it from the same files failed recently."""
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
    return listing.files_of(version), config.load_settings
