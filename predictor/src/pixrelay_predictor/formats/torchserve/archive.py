"""Unpacks an archive safely: no links or special files, no path traversal, and a size limit."""

import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

from pixrelay.errors import StartupError, quoted
from pixrelay.model.text_files import read_json
from pixrelay.settings import MIB

MANIFEST = "MAR-INF/MANIFEST.json"
# Weights barely compress, so an archive that grows more than this holds something else.
_MOST_GROWTH = 50
_ALWAYS_ALLOWED = 256 * MIB
_MOST_MEMBERS = 100_000
_FILE_KEYS = ("serializedFile", "modelFile", "configFile", "requirementsFile")


class _Member(NamedTuple):
    name: str
    size: int  # neither tarfile nor zipfile extracts more than this
    is_folder: bool
    is_file: bool
    open: Callable[[], IO[bytes] | None]


def unpack(archive: Path, target: Path) -> Path:
    """Returns the folder that holds the manifest."""
    allowed = max(_ALWAYS_ALLOWED, _MOST_GROWTH * archive.stat().st_size)
    total = 0
    for number, member in enumerate(_members(archive), 1):
        if not (member.is_file or member.is_folder):
            raise StartupError(f"{archive}: {quoted(member.name)} is a link or a special file")
        if _leaves_folder(member.name):
            raise StartupError(f"{archive}: {quoted(member.name)} points outside the archive")
        if (total := total + member.size) > allowed or number > _MOST_MEMBERS:
            raise StartupError(
                f"{archive} unpacks to over {allowed // MIB} MiB or {_MOST_MEMBERS} files; "
                "if you trust it, unpack it yourself and serve the folder"
            )
        path = target / member.name
        (path if member.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if member.is_file and (source := member.open()):
            with source, path.open("wb") as file:
                shutil.copyfileobj(source, file, MIB)
    for folder in (target, *target.iterdir()):  # a tar.gz has a top folder
        if (folder / MANIFEST).is_file():
            return folder
    raise StartupError(f"{archive} has no {MANIFEST}; make it with torch-model-archiver")


def _members(archive: Path) -> Iterator[_Member]:
    # Test for tar first: one that ends with a .pt file, which is a zip, also passes as a zip.
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for item in tar:
                opener = partial(tar.extractfile, item)
                yield _Member(item.name, item.size, item.isdir(), item.isfile(), opener)
    elif zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                plain = stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG)
                kind = info.is_dir(), plain and not info.is_dir()
                yield _Member(info.filename, info.file_size, *kind, partial(zipped.open, info))
    else:
        raise StartupError(f"{archive} is neither a zip nor a tar file, or it is cut short")


def _leaves_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return bool(path.anchor) or ".." in path.parts


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    model = manifest.get("model")
    if not isinstance(model, dict) or not isinstance(model.get("handler"), str):
        raise StartupError(f"{MANIFEST} names no model.handler")
    for key in _FILE_KEYS:
        if model.get(key) and _leaves_folder(str(model[key])):
            raise StartupError(f"{MANIFEST}: {key} points outside the archive")
    return manifest
