"""Folders and buckets behind one interface. Importing this imports no cloud library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from pixrelay.errors import StartupError


class StoreError(StartupError):
    """The store could not be read, or the copy written. It may work the next time."""


class StoreUnavailableError(StoreError):
    """The store is down or overloaded, so the same request is worth retrying."""


class Entry(NamedTuple):
    """One file of a store."""

    path: str  # from the store's root, with slashes
    size: int
    stamp: str  # changes whenever the content does
    fault: str = ""  # if set, this is a folder that can't be listed, and its path ends in a slash


class Store(ABC):
    address: str  # tells stores apart, and holds no secret

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Lists every file that isn't hidden. Raises StoreError."""

    @abstractmethod
    def read(self, entry: Entry) -> Iterator[bytes]:
        """Yields the content in chunks. Raises StoreError, also if it changed since the listing."""


def is_hidden(path: str) -> bool:
    """Examples are .git, rsync's unfinished files, and ..data in a Kubernetes volume."""
    return any(part.startswith(".") for part in path.split("/"))
