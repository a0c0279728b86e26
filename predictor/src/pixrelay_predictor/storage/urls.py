"""Turns the URLs among the model specs into local paths."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pixrelay.process.user_code import split_name
from pixrelay.settings import ModelSettings
from pixrelay_predictor.conversion.cache import cache_folder
from pixrelay_predictor.storage import Entry, Store, StoreError
from pixrelay_predictor.storage.copies import Copies
from pixrelay_predictor.storage.folder import Folder

S = TypeVar("S", bound=ModelSettings)

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://")
_CALLABLE = re.compile(r"(?<=\.py)(:\w+)$")


def open_store(place: str) -> Store:
    if not _URL.match(place):
        return Folder(Path(place.removeprefix("file://")))
    from pixrelay_predictor.storage.remote import Bucket

    return Bucket(place)


def has_urls(settings: ModelSettings) -> bool:
    return any(_URL.match(split_name(text)[1]) for text in _specs(settings))


def with_downloads(settings: S, holder: ExitStack) -> S:
    """Blocks while it downloads. The files stay until `holder` is closed."""
    if not has_urls(settings):
        return settings
    local = []
    for text in _specs(settings):
        name, spec = split_name(text)
        if _URL.match(spec):
            url, *function = _CALLABLE.split(spec)
            spec = "".join([str(_download(url, cache_folder(settings), holder)), *function])
        local.append(spec if name is None else f"{name}={spec}")
    return replace(settings, model=tuple(local))


def _specs(settings: ModelSettings) -> tuple[str, ...]:
    return settings.model or (os.environ.get("STORAGE_URI", ""),)


def _download(url: str, cache: Path, holder: ExitStack) -> Path:
    """It keeps the URL's last name, which the model's name follows from."""
    store, entries, path = _locate(url)
    copies = Copies(store, cache, url.partition("?")[0])
    folder = copies.hold(entries, holder, path)
    copies.prune()
    return folder / (path or entries[0].path)


def _locate(url: str) -> tuple[Store, list[Entry], str]:
    """With the name for a folder's copy. A file has none."""
    from pixrelay_predictor.storage.remote import Bucket, WebFile

    if url.startswith("https://"):
        return (file := WebFile(url)), file.entries(), ""
    folder = Bucket(url)
    parent, _, name = folder.address.rpartition("/")
    if not parent.endswith(":/") and (entry := (above := Bucket(parent)).file(name)):
        return above, [entry], ""
    if not (entries := folder.entries()):
        raise StoreError(f"there is no file or folder at {folder.address}")
    return folder, entries, name
