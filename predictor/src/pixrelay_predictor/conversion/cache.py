"""Conversions kept between starts. A missing, damaged or read-only cache only costs time."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import openvino as ov

import pixrelay
import pixrelay_predictor
from pixrelay.errors import StartupError, first_line
from pixrelay.settings import ModelSettings
from pixrelay_predictor.conversion import folder
from pixrelay_predictor.conversion.folder import Conversion
from pixrelay_predictor.digests import sha256_of
from pixrelay_predictor.formats import model_texts
from pixrelay_predictor.sources import Kind, ModelSource

log = logging.getLogger(__name__)


def entry_for(source: ModelSource, files: list[Path], settings: ModelSettings) -> Path:
    """The folder for this model's conversion, named after everything that decides it."""
    # `--engine openvino` accepts conversions that `auto` refuses.
    built_for = "raw" if source.task == "classification" else source.task
    parts = [_code_digest(), ov.__version__, settings.engine, built_for]
    parts += map(sha256_of, files)
    parts += map(repr, model_texts(source))
    if source.weights:  # the entry records the file's name
        parts += [source.weights.file.name, source.weights.key or ""]
    if source.kind is Kind.TORCHVISION:
        parts.append(source.spec)
    if settings.config:  # it may set the input's shape, for each model by name
        parts += [source.name, sha256_of(settings.config)]
    parts += (section.keys.model_dump_json() for section in settings.own_sections)
    key = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
    return cache_folder(settings) / key


def cache_folder(settings: ModelSettings) -> Path:
    return (settings.cache_dir or _user_cache() / "pixrelay").absolute()


def fetch(entry: Path) -> Conversion | None:
    if not os.path.isdir(entry):  # noqa: PTH112  Path.is_dir raises where it may not look
        return None
    try:
        conversion = folder.read(entry)
    except StartupError as error:
        log.warning("converting again: %s", error)
        return None
    # These versions are no part of the key, so that an entry also serves where torch is absent.
    if installed(conversion.made_with).items() <= conversion.made_with.items():
        return conversion
    return None


def store(conversion: Conversion, entry: Path) -> str | None:
    """Returns why it could not, if so. The entry may then hold an earlier conversion."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as scratch:
            (draft := Path(scratch) / "entry").mkdir()
            folder.write(conversion, draft)
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)
    except (OSError, RuntimeError) as error:
        return f"can't keep the conversion ({first_line(error)}); see --cache-dir"
    return None


def installed(packages: Iterable[str]) -> dict[str, str]:
    """The versions of those of `packages` that are installed. None of them is imported."""
    versions: dict[str, str] = {}
    for package in packages:
        for found in metadata.distributions(name=package):
            # A CPU build and a CUDA build of one release give the same graph.
            versions.setdefault(package, found.version.partition("+")[0])
    return versions


def _user_cache() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # a container's user may have no home
        return Path("/.cache")


def _code_digest() -> str:
    """Of our own source, which changes in a clone without a change of version."""
    folders = [*pixrelay.__path__, *pixrelay_predictor.__path__]
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
