"""The base classes of model formats. Only `open` and `load_module` may import a framework."""

import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class Files(NamedTuple):
    """The files that decide what a model computes. All of them go into the cache's key."""

    weights: list[Path]  # these alone make the digest
    others: tuple[Path, ...] = ()


class Format:
    """All but ONNX extend `TorchFormat` or `ReadyFormat`. A location is a --model value."""

    example: ClassVar[str]  # of a location, for messages
    suffixes: ClassVar[tuple[str, ...]] = ()  # of its files, which also finds one in a folder
    marker: ClassVar[str | None] = None  # a file whose presence identifies a folder of this format
    is_export: ClassVar[bool] = False  # if its original is in the same folder, that is preferred
    takes_weights: ClassVar[bool] = False  # --weights may replace its own
    is_handler: ClassVar[bool] = False  # its code reads requests, so no config or hook applies

    def recognises(self, location: str) -> bool:
        path = Path(location)
        if path.is_dir():
            return bool(self.marker and (path / self.marker).is_file())
        return path.is_file() and path.name.lower().endswith(self.suffixes)

    def default_name(self, location: str) -> str:
        return Path(location).stem

    def files(self, spec: ModelSpec) -> Files:
        """The model's files, which are downloaded if need be."""
        return Files([Path(spec.location)])


class TorchFormat(Format, ABC):
    """A format that holds a torch module, which the loader analyses, converts and caches."""

    is_cached: ClassVar[bool] = True  # its files alone decide what it computes

    @abstractmethod
    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        """A saved graph has devices built in, so it is loaded onto `device`. Others move later."""


class ReadyFormat(Format, ABC):
    """A format that is served as it is, with no conversion."""

    @abstractmethod
    def open(self, spec: ModelSpec) -> Artifact: ...


def zip_members(location: str) -> set[str]:
    """The base names in a zip file. They tell torch's formats apart, which all may end in .pt."""
    if not (Path(location).is_file() and zipfile.is_zipfile(location)):
        return set()
    with zipfile.ZipFile(location) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}
