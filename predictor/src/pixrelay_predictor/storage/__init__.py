"""Where models are stored, and in which layout. Importing this imports no cloud library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from pixrelay.errors import StartupError

# The files in which a model's author states its preprocessing.
RECIPE_FILES = ("preprocessor_config.json", "processor_config.json", "config.json")


class StoreError(StartupError):
    """The store could not be read, or the copy written. It may work the next time."""


class StoreUnavailableError(StoreError):
    """The store is down or overloaded, so the same request is worth retrying."""


class Entry(NamedTuple):
    """One file of a store."""

    path: str  # from the store's root, with slashes
    size: int
    stamp: str  # changes whenever the content does


class Store(ABC):
    address: str  # tells stores apart, and holds no secret

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Every file, but for hidden ones. Raises StoreError."""

    @abstractmethod
    def read(self, entry: Entry) -> Iterator[bytes]:
        """The content, in pieces. Raises StoreError, also if it is no longer what was listed."""


def is_hidden(path: str) -> bool:
    """As git's folder, rsync's unfinished files and the insides of a Kubernetes volume are."""
    return any(part.startswith(".") for part in path.split("/"))
