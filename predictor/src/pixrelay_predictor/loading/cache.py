"""Caches OpenVINO conversions and ONNX verdicts on disk, so that later starts skip that work.

A damaged or read-only cache only costs time.
"""

import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import openvino as ov
from pydantic import TypeAdapter

import pixrelay
import pixrelay_predictor
from pixrelay.errors import StartupError, first_line
from pixrelay.stores.cache import Cache, discard
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.formats.base import Format, TorchFormat
from pixrelay_predictor.loading.digests import sha256_of
from pixrelay_predictor.onnx.verdict import LIBRARIES, Verdict
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion, installed
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)

_THIS_PROCESS = os.urandom(16).hex()


def conversion_entry(model_format: TorchFormat, spec: ModelSpec) -> Path | None:
    """The cache entry for a conversion, if any. It isn't evicted until `spec.held` is closed."""
    if not (spec.run.cache_dir and (model_format.is_cached or spec.joins_other_models)):
        return None
    made_from = [_key_for(model_format, spec)]
    if not model_format.is_cached:
        # A Python model may read anything, so its entry is valid only for this copy of the
        # version's files, and for this process, during which the installed packages don't change.
        made_from += spec.location, _THIS_PROCESS
    return _held(_cache(spec).entry("conversion", made_from), spec)


def verdict_entry(model_format: Format, spec: ModelSpec) -> Path | None:
    """Like `conversion_entry`, for the verdict on an ONNX file."""
    if not spec.run.cache_dir:
        return None
    # Each precision has kernels of its own, which may crash where the others don't.
    made_from = _key_for(model_format, spec), spec.run.precision
    return _held(_cache(spec).entry("verdict", made_from, ".json"), spec)


def _held(entry: Path, spec: ModelSpec) -> Path:
    _cache(spec).hold(entry, spec.held)
    return entry


def _cache(spec: ModelSpec) -> Cache:
    assert spec.run.cache_dir
    return Cache(spec.run.cache_dir, spec.run.cache_limit)


def _key_for(model_format: Format, spec: ModelSpec) -> str:
    """A hash of everything that affects the conversion. Moving the files doesn't change it."""
    files = model_format.files(spec)
    parts = [*map(sha256_of, (*files.weights, *files.others))] or [spec.location]
    parts += (path.name for path in files.others)
    # `--engine openvino` accepts conversions that `auto` refuses.
    parts += _code_digest(*_source_folders()), ov.__version__, spec.run.engine, repr(spec.overrides)
    parts += spec.triton_inputs  # These decide the order of a TorchScript model's inputs.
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
    else:
        if _is_current(artifact.conversion.made_with, artifact.conversion.made_with):
            return artifact
    discard(entry)
    return None


def _is_current(made_with: dict[str, str], libraries: Iterable[str]) -> bool:
    """These versions aren't in the key, so that an entry also works where torch is absent."""
    return _installed(tuple(libraries)).items() <= made_with.items()


_installed = cache(installed)  # slow enough to delay every load on demand


def keep(conversion: Conversion, spec: ModelSpec, entry: Path) -> None:
    if not spec.joins_other_models:  # A repository's version is a copy, which never changes.
        model_format = format_of(spec.location)
        assert isinstance(model_format, TorchFormat)
        # The entry is named after the files as they were before the conversion read them.
        if conversion_entry(model_format, spec) != entry:
            raise StartupError("can't keep the conversion, as the model's files changed meanwhile")
    constants = (op for op in conversion.graph.get_ops() if op.get_type_name() == "Constant")
    try:
        with _cache(spec).adding(entry, sum(op.get_byte_size() for op in constants)) as draft:
            draft.mkdir()
            folder.write(conversion, spec.name, draft)
    except (OSError, RuntimeError) as error:
        cause = first_line(error)
        raise StartupError(f"can't keep the conversion ({cause}); see --cache-dir") from None


def fetch_verdict(entry: Path) -> Verdict | None:
    try:
        verdict = TypeAdapter(Verdict).validate_json(entry.read_bytes())
    except (OSError, ValueError):
        return None
    return verdict if _is_current(verdict.made_with, LIBRARIES) else None


def keep_verdict(verdict: Verdict, spec: ModelSpec, entry: Path) -> None:
    text = TypeAdapter(Verdict).dump_json(verdict)
    try:
        with _cache(spec).adding(entry, len(text)) as draft:
            draft.write_bytes(text)
    except OSError as error:
        log.warning("can't keep the verdict (%s); see --cache-dir", first_line(error))


def _source_folders() -> list[str]:
    return [*pixrelay.__path__, *pixrelay_predictor.__path__]


@cache
def _code_digest(*folders: str) -> str:
    """Hashes our own source, which can change in a checkout while the version stays the same."""
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
