"""Turns the URLs among the model specs into local paths."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pixrelay.process.user_code import split_name
from pixrelay.settings import ModelSettings
from pixrelay.stores import Entry, Store, StoreError, retried
from pixrelay.stores.cache import Cache
from pixrelay.stores.places import is_url
from pixrelay.stores.spellings import is_web_file
from pixrelay_predictor.storage import RECIPE_FILES, sidecars_of
from pixrelay_predictor.storage.copies import Copies, cache_of

S = TypeVar("S", bound=ModelSettings)

_CALLABLE = re.compile(r"(?<=\.py)(:\w+)$")


def has_urls(settings: ModelSettings) -> bool:
    return any(is_url(split_name(text)[1]) for text in _specs(settings))


def with_downloads(settings: S, holder: ExitStack) -> S:
    """Blocks while it downloads. The files stay until `holder` is closed."""
    if not has_urls(settings):
        return settings
    local = []
    for text in _specs(settings):
        name, spec = split_name(text)
        if is_url(spec):
            url, *function = _CALLABLE.split(spec)
            spec = "".join([str(_download(url, cache_of(settings), holder)), *function])
        local.append(spec if name is None else f"{name}={spec}")
    return replace(settings, model=tuple(local))


def _specs(settings: ModelSettings) -> tuple[str, ...]:
    return settings.model or (os.environ.get("STORAGE_URI", ""),)


def _download(url: str, cache: Cache, holder: ExitStack) -> Path:
    """The local path ends in the URL's last name, which gives the model its default name."""
    from pixrelay.stores.remote import Bucket, WebFile

    def copy(store: Store, entries: list[Entry], inside: str = "") -> Path:
        return Copies(store, cache).hold(entries, holder, inside) / inside

    if is_web_file(url):
        entries = (file := retried(partial(WebFile, url))).entries()
        return copy(file, entries) / entries[0].path
    folder = Bucket(url)
    parent, _, name = folder.address.rpartition("/")
    if not folder.prefix:  # a whole bucket
        return copy(folder, _files_in(folder), name)
    # The hub keeps ONNX files in onnx/ and their recipe above it, so such a copy starts there.
    if name.lower().endswith(".onnx") and parent.endswith("/onnx") and "/" in folder.prefix:
        parent, name = parent.removesuffix("/onnx"), f"onnx/{name}"
    above = Bucket(parent)

    def find(name: str) -> Entry | None:
        return retried(partial(above.file, name))

    if entry := find(name):
        entries = [entry]
    elif name == "onnx":
        entries = [each._replace(path=f"onnx/{each.path}") for each in _files_in(folder)]
    else:
        return copy(folder, _files_in(folder), name.rpartition("/")[2])
    return copy(above, [*entries, *filter(None, map(find, _companions(name)))]) / name


def _files_in(folder: Store) -> list[Entry]:
    if not (entries := retried(folder.entries)):
        raise StoreError(f"there is no file or folder at {folder.address}")
    return entries


def _companions(name: str) -> list[str]:
    """The files outside a file or folder that loading it from a disk would look at."""
    if name == "onnx":
        return [*RECIPE_FILES]
    if (suffix := PurePosixPath(name).suffix.lower()) in (".py", ".mar"):
        return []
    data = [f"{name}.data", f"{name}_data"]  # as torch and Optimum name an ONNX file's weights
    return [*map(str, sidecars_of(PurePosixPath(name))), *(data if suffix == ".onnx" else ())]
