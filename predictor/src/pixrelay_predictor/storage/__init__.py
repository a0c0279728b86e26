"""Where models are stored, and in which layout. Importing this imports no cloud library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from pixrelay.errors import StartupError

P = TypeVar("P", bound=PurePath)

# The files beside an export in which its author states how it is used.
RECIPE_FILES = ("preprocessor_config.json", "processor_config.json", "config.json", "modules.json")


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
        """Lists every file that isn't hidden. Raises StoreError."""

    @abstractmethod
    def read(self, entry: Entry) -> Iterator[bytes]:
        """Yields the content in chunks. Raises StoreError, also if it changed since the listing."""


def sidecars_of(export: P) -> list[P]:
    """Where those files may lie. The hub keeps ONNX files in onnx/, and those above it."""
    is_inside = export.parent.name == "onnx" and export.suffix.lower() == ".onnx"
    return [folder / name for folder in export.parents[: 1 + is_inside] for name in RECIPE_FILES]


def is_hidden(path: str) -> bool:
    """Examples are .git, rsync's unfinished files, and ..data in a Kubernetes volume."""
    return any(part.startswith(".") for part in path.split("/"))
