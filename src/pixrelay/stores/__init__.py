"""Folders and buckets behind one interface. Importing this imports no cloud library."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from threading import Event
from time import monotonic
from typing import NamedTuple, TypeVar

from pixrelay.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 60.0  # seconds for which a store that is down is retried
_LONGEST_PAUSE = 16


class StoreError(StartupError):
    """The store could not be read, or the copy written. It may work the next time."""


class StoreUnavailableError(StoreError):
    """The store is down or overloaded, so the same request is worth retrying."""


class StoreFullError(StoreError):
    """The disk has no room, or the folder has reached its limit."""


class NoSuchFileError(StoreError):
    """The store answered, and has no such file."""


class Entry(NamedTuple):
    """One file of a store."""

    path: str  # from the store's root, with slashes
    size: int
    stamp: str  # changes whenever the content does
    fault: str = ""  # if set, this is a folder that can't be listed, and its path ends in a slash


class Store(ABC):
    """Every method blocks, fails quickly, and raises StoreError."""

    address: str  # tells stores apart, and holds no secret

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Lists every file that isn't hidden, in sorted order."""

    @abstractmethod
    def read(self, entry: Entry, start: int = 0) -> Iterator[bytes]:
        """Yields the content from `start`, in chunks. Fails if it changed since the listing."""


class Place(Store):
    """A folder or a bucket's prefix, which may hold any number of files and can be written to."""

    @abstractmethod
    def walk(self, patience: float = 0) -> Iterator[Entry]:
        """Yields the files that aren't hidden, in any order, without keeping the listing."""

    @abstractmethod
    def get(self, path: str, span: range | None = None) -> bytes:
        """The file as it is now, or that span of its bytes."""

    @abstractmethod
    def create(self, path: str, content: bytes) -> bool:
        """Writes a file atomically. If it exists already, leaves it alone and returns False."""


class Backoff:
    """Waits longer after each failure in a row, until `patience` seconds have passed."""

    def __init__(self, patience: float, cancelled: Event | None = None) -> None:
        self._patience, self._cancelled = patience, cancelled or Event()
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pause = 1

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise StoreError("the download was cancelled")

    def wait_or_raise(self, error: StoreUnavailableError) -> None:
        if self._deadline is None:
            self._deadline = monotonic() + self._patience
        if (left := self._deadline - monotonic()) <= 0:
            raise error
        log.warning("%s; retrying in %.0f s", error, pause := min(self._pause, left))
        self._cancelled.wait(pause)
        self.raise_if_cancelled()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def retried(work: Callable[[], T], patience: float = PATIENCE) -> T:
    """Blocks, and repeats `work` while the store is unavailable."""
    backoff = Backoff(patience)
    while True:
        try:
            return work()
        except StoreUnavailableError as error:
            backoff.wait_or_raise(error)


def is_hidden(path: str) -> bool:
    """Examples are .git, rsync's unfinished files, and ..data in a Kubernetes volume."""
    return path.startswith(".") or "/." in path
