"""What a format has. Only its `open` or `load_module` may import a framework."""

import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec


class Files(NamedTuple):
    """Those that decide what a model computes. All of them go into the cache's key."""

    weights: list[Path]  # these alone make the digest
    others: tuple[Path, ...] = ()


class Format:
    """Each but ONNX extends `TorchFormat` or `ReadyFormat`. A location is what --model gives."""

    example: ClassVar[str]  # of a location, for messages
    suffixes: ClassVar[tuple[str, ...]] = ()  # of its files, which also finds one in a folder
    marker: ClassVar[str | None] = None  # the file that shows a folder to be one
    is_export: ClassVar[bool] = False  # it often lies beside its original, which is then preferred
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
        """They are downloaded if need be."""
        return Files([Path(spec.location)])


class TorchFormat(Format, ABC):
    """It holds a torch module. The loader analyses, converts and caches that."""

    is_cached: ClassVar[bool] = True  # its files alone decide what it computes

    @abstractmethod
    def load_module(self, spec: ModelSpec, device: str) -> TorchModel:
        """A saved graph names devices, so it is loaded onto `device`. Any other is moved later."""


class ReadyFormat(Format, ABC):
    """It is served as it is."""

    @abstractmethod
    def open(self, spec: ModelSpec) -> Artifact: ...


def zip_members(location: str) -> set[str]:
    """Their names, without folders. The suffix .pt is used for every kind of torch's files."""
    if not (Path(location).is_file() and zipfile.is_zipfile(location)):
        return set()
    with zipfile.ZipFile(location) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}
