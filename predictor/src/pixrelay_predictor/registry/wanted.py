"""Reads what a model's folder asks for: its configs, and the files that make each version."""

import hashlib
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from pixrelay.errors import StartupError
from pixrelay.model.text_files import text_of
from pixrelay.stores import Entry, StoreError
from pixrelay_predictor.loading.version_specs import (
    ModelConfig,
    read_model_config,
    read_version_config,
)
from pixrelay_predictor.registry.capabilities import parts_stated_in
from pixrelay_predictor.registry.policy import Precedent, Revision, Wanted
from pixrelay_predictor.storage.layout import CONFIG, TRITON_CONFIG, Listing

log = logging.getLogger(__name__)

_LARGEST_CONFIG = 16 << 20
_MODEL_BESIDE = re.compile(r"model(_filename)?[\"']?\s*:\s*[\"']?\.\.")


class Folder(NamedTuple):
    """One model in the last listing."""

    listing: Listing
    changing: Collection[str] = frozenset()  # the paths that differ from the listing before


@dataclass(frozen=True)
class Source:
    """All that a revision is made from."""

    name: str
    version: str
    files: tuple[Entry, ...]
    config: ModelConfig

    @property
    def revision(self) -> Revision:
        made_from = ascii((self.files, self.config.load_settings))
        return Revision(self.version, hashlib.sha256(made_from.encode()).hexdigest())


class ConfigReader:
    """For one model. Its methods block."""

    def __init__(self, name: str, read: Callable[[Entry], bytes]) -> None:
        self._name, self._read = name, read
        self._texts: dict[str, tuple[Entry, str]] = {}  # by path
        self._had_content: set[str] = set()
        self._ignored: tuple[str, ...] = ()

    def is_changing(self, folder: Folder) -> bool:
        return any(f"{self._name}/{file}" in folder.changing for file in (CONFIG, TRITON_CONFIG))

    def wanted(self, folder: Folder, is_explicit: bool) -> tuple[Wanted, dict[Revision, Source]]:
        """Raises StartupError if nothing may change."""
        name, listing = self._name, folder.listing
        if listing.fault:
            raise StoreError(f"can't list {name}/: {listing.fault}")
        pbtxt, yaml = (self._text(listing.shared_file(file)) for file in (TRITON_CONFIG, CONFIG))
        config = read_model_config(name, listing, pbtxt, yaml)
        if (ignored := config.triton.ignored) not in ((), self._ignored):
            log.info("%s/%s: these are ignored: %s", name, TRITON_CONFIG, ", ".join(ignored))
        self._ignored = ignored

        beside = [each for each in listing.shared if not _is_config(each.path)]
        changing_beside = {path for path in folder.changing if path.count("/") == 1}
        changing = {path.split("/")[1] for path in {*folder.changing} - changing_beside}
        sources: dict[Revision, Source] = {}
        for version, files in listing.versions.items():
            used = self._used_by(files, {*changing_beside, *(e.path for e in beside)}, pbtxt + yaml)
            if used & changing_beside:
                changing.add(version)
            shared = (each for each in beside if each.path in used)
            source = Source(name, version, (*shared, *files), config)
            sources[source.revision] = source
        revisions = {revision.version: revision for revision in sources}
        policy, precedents = config.triton.policy, self._precedents(listing)
        return Wanted(revisions, config.traffic, policy, changing, precedents, is_explicit), sources

    def check_own_config(self, source: Source) -> None:
        """Raises StartupError if the version's config.yaml has become empty."""
        self._text(_own_config(source.files))

    def _precedents(self, listing: Listing) -> dict[str, Precedent]:
        """For each version with no config.yaml, or an empty one, what the last one states."""
        configs = {
            version: file
            for version, files in listing.versions.items()
            if (file := _own_config(files)) and file.size
        }
        precedents: dict[str, Precedent] = {}
        for before, version in pairwise(sorted(listing.versions, key=int)):
            if version not in configs and before in configs:
                precedents[version] = Precedent(before, self._stated_in(configs[before]))
            elif version not in configs and before in precedents:
                precedents[version] = precedents[before]
        return precedents

    def _stated_in(self, config: Entry) -> frozenset[str]:
        try:
            return parts_stated_in(read_version_config(self._text(config), config.path))
        except StoreError:
            raise
        except StartupError:  # a broken version sets no precedent
            return frozenset()

    def _used_by(self, files: list[Entry], beside: set[str], configs: str) -> set[str]:
        """The files beside a version's folder that it may read. Only these cause a reload."""
        if not beside or any(each.path.endswith(".py") for each in files):  # code may read any
            return beside
        try:
            configs += "\n" + self._text(_own_config(files))
        except StartupError:  # the version's own load will report it
            return beside
        named = {path for path in beside if path.partition("/")[2] in configs}
        has_code = any(path.endswith(".py") for path in named)
        return beside if has_code or _MODEL_BESIDE.search(configs) else named

    def _text(self, file: Entry | None) -> str:
        """Refuses a config that has become empty, as that suggests a failed upload."""
        if not file:
            return ""
        if file.size > _LARGEST_CONFIG:
            raise StartupError(f"{file.path} is too large for a config")
        known, text = self._texts.get(file.path, (None, ""))
        if known != file:
            self._texts[file.path] = file, (text := text_of(self._read(file), file.path))
        if text.strip():
            self._had_content.add(file.path)
        elif file.path in self._had_content:
            raise StartupError(f"{file.path} has become empty; restore it or delete it")
        return text


def _is_config(path: str) -> bool:
    return path.partition("/")[2] in (CONFIG, TRITON_CONFIG)


def _own_config(files: Collection[Entry]) -> Entry | None:
    return next((each for each in files if each.path.split("/")[2:] == [CONFIG]), None)
