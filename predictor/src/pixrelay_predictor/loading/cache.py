"""Conversions and verdicts, kept between starts. A damaged or read-only cache only costs time."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import openvino as ov
from pydantic import TypeAdapter

import pixrelay
import pixrelay_predictor
from pixrelay.errors import StartupError, first_line
from pixrelay_predictor.formats.base import Format
from pixrelay_predictor.loading.digests import sha256_of
from pixrelay_predictor.onnx.verdict import LIBRARIES, Verdict
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion, installed
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


def key_for(model_format: Format, spec: ModelSpec) -> str:
    """A hash of everything that decides the conversion, and of no path."""
    files = model_format.files(spec)
    parts = [*map(sha256_of, (*files.weights, *files.others))] or [spec.location]
    parts += (path.name for path in files.others)
    # `--engine openvino` accepts conversions that `auto` refuses.
    parts += _code_digest(), ov.__version__, spec.run.engine, repr(spec.overrides)
    if spec.trial_photo:
        parts.append(sha256_of(spec.trial_photo))
    if weights := spec.weights:  # the entry records the file's name
        parts += sha256_of(weights.file), repr(replace(weights, file=Path(weights.file.name)))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def fetch(entry: Path) -> OpenVinoArtifact | None:
    if not os.path.isdir(entry):  # noqa: PTH112  Path.is_dir raises where it may not look
        return None
    try:
        artifact = folder.read(entry)
    except StartupError as error:
        log.warning("converting again: %s", error)
        return None
    made_with = artifact.conversion.made_with
    return artifact if _is_current(made_with, made_with) else None


def _is_current(made_with: dict[str, str], libraries: Iterable[str]) -> bool:
    """These versions are no part of the key, so that an entry also serves where torch is absent."""
    return installed(libraries).items() <= made_with.items()


def store(conversion: Conversion, name: str, entry: Path) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as scratch:
            (draft := Path(scratch) / "entry").mkdir()
            folder.write(conversion, name, draft)
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)
    except (OSError, RuntimeError) as error:
        cause = first_line(error)
        raise StartupError(f"can't keep the conversion ({cause}); see --cache-dir") from None


def fetch_verdict(entry: Path) -> Verdict | None:
    try:
        verdict = TypeAdapter(Verdict).validate_json(entry.read_bytes())
    except (OSError, ValueError):
        return None
    return verdict if _is_current(verdict.made_with, LIBRARIES) else None


def store_verdict(verdict: Verdict, entry: Path) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as scratch:
            (draft := Path(scratch) / "entry").write_bytes(TypeAdapter(Verdict).dump_json(verdict))
            draft.replace(entry)
    except OSError as error:
        log.warning("can't keep the verdict (%s); see --cache-dir", first_line(error))


def _code_digest() -> str:
    """Of our own source, which changes in a clone without a change of version."""
    folders = [*pixrelay.__path__, *pixrelay_predictor.__path__]
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
