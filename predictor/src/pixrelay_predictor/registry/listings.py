"""The last listing of a repository, and what differs from the one before."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from pixrelay.process.threads import in_daemon_thread
from pixrelay.stores import Entry, Store, StoreError, retried
from pixrelay_predictor.registry import metrics
from pixrelay_predictor.registry.wanted import Folder
from pixrelay_predictor.storage.layout import Listing, group_by_model

log = logging.getLogger(__name__)


class Listings:
    def __init__(self, store: Store, *, is_polled: bool, pipelines: Sequence[str] = ()) -> None:
        """Each of the `pipelines` of --config is listed too, as a version 1 that has no files."""
        self.models: dict[str, Listing] = {}
        self._store, self._pipelines, self._is_polled = store, pipelines, is_polled
        self._entries: list[Entry] | None = None
        self._changing: dict[str, set[str]] = {}  # paths, by model
        self._warnings: set[str] = set()
        self._is_reachable = True

    def __contains__(self, name: str) -> bool:
        """A deleted model still counts until two listings in a row lack it."""
        return name in self.models or name in self._changing

    def folder(self, name: str) -> Folder:
        return Folder(self.models.get(name) or Listing(), self._changing.get(name, frozenset()))

    async def refresh(self, patience: float = 0) -> None:
        """Lists the store again. If that raises StoreError, the last listing is kept."""
        try:
            entries = await in_daemon_thread(retried, self._store.entries, patience)
            if entries == self._entries:
                self._changing = {}
            else:
                self._take(entries, *group_by_model(entries))
        except StoreError as error:
            metrics.STORE_ERRORS.inc()
            if self._entries is not None and self._is_reachable:
                log.warning("%s; what is loaded keeps serving", error)
            self._is_reachable = False
            raise
        if not self._is_reachable:
            log.info("%s can be read again", self._store.address)
        self._is_reachable = True

    def _take(self, entries: list[Entry], models: dict[str, Listing], warnings: set[str]) -> None:
        # A volume that was unmounted looks like this, and must not unload every model.
        if self._is_polled and _has_versions(self.models) and not _has_versions(models):
            raise StoreError(f"{self._store.address} is empty")
        # A repository with no model stays empty, since a pipeline has nothing to run there.
        for name in self._pipelines if _has_versions(models) else ():
            if not models.get(name, Listing()).is_model:
                models[name] = Listing(versions={"1": []})
        for warning in sorted(warnings - self._warnings):
            log.warning("%s", warning)
        changing = defaultdict(set)
        if self._is_polled and self._entries is not None:
            for entry in _files(self.models) ^ _files(models):
                changing[entry.path.partition("/")[0]].add(entry.path)
        for name in changing.keys() & self._changing.keys():
            if paths := changing[name] & self._changing[name]:
                warnings.add(warning := f"{min(paths)} keeps changing, so it isn't read yet")
                if warning not in self._warnings:
                    log.warning("%s", warning)
        self._entries, self._warnings = entries, warnings
        self.models, self._changing = models, {**changing}


def _has_versions(models: dict[str, Listing]) -> bool:
    return any(listing.versions for listing in models.values())


def _files(models: dict[str, Listing]) -> set[Entry]:
    folders = (
        each for model in models.values() for each in (model.shared, *model.versions.values())
    )
    return {entry for folder in folders for entry in folder}
