"""A bulk run's settings. Every shard, and every restart, must match them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import orjson
from pydantic import BaseModel

from pixrelay.cli.records import printable
from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.stores import PATIENCE, NoSuchFileError, Place, retried

NAME = "_pixrelay.json"  # Parquet's readers skip a name that begins with an underscore.
_FORMAT_VERSION = 1  # covers this file, the parts' names and columns, and how files are sharded


class Model(BaseModel):
    name: str
    version: str | None
    digest: str  # of its weights
    settings: str  # a hash of its task, recipe and labels

    @classmethod
    def of(cls, info: ModelInfo, version: str | None) -> Self:
        # Leave out the batch size, which changes no answer, and the list of versions, which changes
        # on a third-party server.
        settings = replace(info, max_batch_size=0, versions=(), digest="").fingerprint
        return cls(name=info.name, version=version, digest=info.digest, settings=settings)

    def __str__(self) -> str:
        version = f" version {self.version}" if self.version else ""
        weights = self.digest.removeprefix("sha256:")[:12] or "unknown"
        return f"{self.name}{version} (weights {weights}, settings {self.settings[:8]})"


class Manifest(BaseModel):
    format_version: int = _FORMAT_VERSION
    model: Model
    options: dict[str, Any]
    column: Literal["prediction", "embedding"]
    shards: int
    folders: dict[str, str]  # how the rows name each local folder, by its real path

    @classmethod
    def read(cls, output: Place) -> Self | None:
        try:
            stated = orjson.loads(retried(lambda: output.get(NAME)))
            if (version := stated["format_version"]) == _FORMAT_VERSION:
                return cls.model_validate(stated)
        except NoSuchFileError:
            return None
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{output.address}/{NAME} is damaged") from None
        raise StartupError(
            f"{output.address} has format version {version}, and this release reads "
            f"{_FORMAT_VERSION}; upgrade pixrelay"
        )

    def write(self, output: Place) -> "Manifest":
        """Returns the stored manifest, which is another shard's if that wrote one first."""
        other = None
        with suppress(NoSuchFileError):
            names = (entry.path for entry in output.walk(PATIENCE))
            other = next((name for name in names if not name.startswith("_")), None)
        if not other:
            retried(lambda: output.create(NAME, self.model_dump_json(indent=2).encode()))
        if manifest := Manifest.read(output):
            return manifest
        raise StartupError(
            f"{output.address} holds other files, such as {other}; give an empty --output"
        )

    def check_run(self, shards: int, options: dict[str, Any], places: Sequence[str]) -> None:
        if shards != self.shards:
            raise _refusal(f"--shard I/{self.shards}, not I/{shards}")
        if options != self.options:
            raise _refusal(f"the options {self.options}, not {options}")
        for real, name in local_folders(places).items():
            if self.folders.get(real, name) != name:
                raise _refusal(f"the name {self.folders[real]} for the folder {name}")

    def check_model(self, model: Model | str) -> None:
        if model != self.model:
            raise _refusal(f"the model {self.model}, and the server now has {model}")


def local_folders(places: Sequence[str]) -> dict[str, str]:
    """As printable text, because JSON can't hold a name that is not UTF-8."""
    folders = filter(Path.is_dir, map(Path, places))
    return {printable(os.path.realpath(folder)): printable(str(folder)) for folder in folders}


def _refusal(what: str) -> StartupError:
    return StartupError(f"this run was begun with {what}; go on with that, or give a new --output")
