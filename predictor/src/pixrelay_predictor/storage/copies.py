"""Local copies of a store's files, as entries of the cache.

A copy is named after its files' stamps, so it never changes. It stays cached after an unload.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from time import monotonic

from pixrelay.errors import StartupError, quoted
from pixrelay.settings import MIB, ModelSettings
from pixrelay.stores import PATIENCE, Backoff, Entry, Store, StoreError, StoreUnavailableError
from pixrelay.stores.cache import Cache, discard
from pixrelay_predictor.spec import cache_folder

log = logging.getLogger(__name__)

_REPORT_EVERY = 3.0


def cache_of(settings: ModelSettings) -> Cache:
    return Cache(cache_folder(settings), settings.cache_limit)


class Copies:
    """Thread-safe."""

    def __init__(self, store: Store, cache: Cache) -> None:
        self._store, self._cache = store, cache

    def has(self, entries: Sequence[Entry]) -> bool:
        """Whether `hold` would download nothing."""
        return _is_whole(self._entry(entries, ""), entries)

    def hold(
        self,
        entries: Sequence[Entry],
        holder: ExitStack,
        inside: str = "",
        *,
        patience: float = PATIENCE,
        cancelled: Event | None = None,
    ) -> Path:
        """A folder with these files, under `inside`. It stays until `holder` is closed.

        A store that is down is retried until `patience` seconds have passed without progress.
        Setting `cancelled` ends a download with a StoreError.
        """
        for entry in entries:
            if entry.fault:
                raise StoreError(f"can't list {self._store.address}/{entry.path}: {entry.fault}")
            if entry.path.startswith("/") or ".." in f"{inside}/{entry.path}".split("/"):
                raise StartupError(f"the name {quoted(entry.path)} points outside the store")
        self._cache.hold(copy := self._entry(entries, inside), holder)
        was_there = os.path.isdir(copy)  # noqa: PTH112  Path.is_dir raises where it may not look
        if _is_whole(copy / inside, entries):
            return copy
        if was_there:
            log.warning("%s is damaged, so it is copied again", copy)
            discard(copy)
        try:
            with self._cache.adding(copy, sum(entry.size for entry in entries)) as draft:
                self._fill(draft / inside, entries, Backoff(patience, cancelled))
        except OSError as error:
            raise StoreError(
                f"can't keep a copy in {self._cache.folder}: {error.strerror}; see --cache-dir"
            ) from None
        return copy

    def _entry(self, entries: Sequence[Entry], inside: str) -> Path:
        return self._cache.entry("copy", (self._store.address, inside, [*map(tuple, entries)]))

    def _fill(self, folder: Path, entries: Sequence[Entry], backoff: Backoff) -> None:
        total, done, reported = sum(entry.size for entry in entries), 0, monotonic()
        largest = f"{self._store.address}/{max(entries, key=lambda entry: entry.size).path}"
        log.info("copying %.1f MiB, most of it %s", total / MIB, largest)
        for entry in entries:
            (target := folder / entry.path).parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                for chunk in self._chunks(entry, backoff):
                    done += file.write(chunk)
                    if monotonic() - reported > _REPORT_EVERY:
                        reported = monotonic()
                        log.info("copied %d%% of %.1f MiB", 100 * done / total, total / MIB)
                if file.tell() != entry.size:
                    raise StoreError(f"{entry.path} has {file.tell()} bytes, not {entry.size}")
                file.flush()
                os.fsync(file.fileno())

    def _chunks(self, entry: Entry, backoff: Backoff) -> Iterator[bytes]:
        """After a fault, the download goes on from where it was."""
        done = 0
        while done < entry.size:
            try:
                for chunk in self._store.read(entry, done):
                    done += len(chunk)
                    backoff.raise_if_cancelled()
                    backoff.reset()
                    yield chunk
                return
            except StoreUnavailableError as error:
                backoff.wait_or_raise(error)


def _is_whole(folder: Path, entries: Sequence[Entry]) -> bool:
    try:
        return all((folder / entry.path).stat().st_size == entry.size for entry in entries)
    except OSError:
        return False
