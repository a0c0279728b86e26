"""Estimates the memory that a model will need, from the sizes of its files and before its load.

The figures are for a lean build, which has one compiled copy. They leave out mapped files, which
the kernel can take back.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pixrelay.process.cpus import cpu_count
from pixrelay.settings import MIB
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.formats.base import Format, TorchFormat
from pixrelay_predictor.formats.onnx_file import OnnxFile
from pixrelay_predictor.loading import explained
from pixrelay_predictor.loading.cache import key_for
from pixrelay_predictor.openvino.text_tower import TEXT_FILES
from pixrelay_predictor.spec import ModelSpec

_TORCH = 250 * MIB  # to import it
_ONNX_CHILD = 150 * MIB  # a process with both ONNX Runtime and OpenVINO
_TORCH_CHILD = 350 * MIB
_stopped_at: dict[tuple[str, int], int] = {}


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    kept: int  # while it serves
    peak: int  # while it loads, with the child process that converts it
    # A file's size is only a hint of what converting it takes. So a load is refused only if this
    # much doesn't fit, and a child that then takes too much is stopped.
    least_peak: int
    converts: bool = False  # even describing it takes that peak


def estimate(spec: ModelSpec) -> Footprint:
    """It may read or download the model's files. Any failure is a StartupError."""
    with explained(spec):
        need = _from_files(spec)
        if not (need.converts and (reached := _stopped_at.get(_identity(spec)))):
            return need
    peak = max(need.peak, reached * 3 // 2)
    return replace(need, peak=peak, least_peak=max(need.least_peak, reached))


def remember_peak(spec: ModelSpec, reached: int) -> None:
    """Of a conversion that was stopped, so that it isn't tried again with no more room."""
    _stopped_at[_identity(spec)] = reached


def of_full_build(lean: Footprint) -> Footprint:
    """Two copies; Winograd's weights and a copy for batches, which are bounded; and each lane's."""
    size = 2 * lean.kept + min(2 * lean.kept, 128 * MIB)
    size += cpu_count() * min(lean.kept // 8, 32 * MIB)
    return Footprint(size, size, size)


def _identity(spec: ModelSpec) -> tuple[str, int]:
    return spec.location, _weight_bytes(format_of(spec.location), spec)


def _weight_bytes(model_format: Format, spec: ModelSpec) -> int:
    return _size([spec.weights.file] if spec.weights else model_format.files(spec).weights)


def _from_files(spec: ModelSpec) -> Footprint:
    model_format = format_of(spec.location)
    weights = _weight_bytes(model_format, spec)
    if isinstance(model_format, OnnxFile):
        if _cached(model_format, spec, f"-{spec.run.precision}.json"):
            return _compiled(weights)
        return _after_child(_ONNX_CHILD, weights)
    if model_format.is_handler or spec.run.engine == "torch":
        return _on_torch(weights)
    if not isinstance(model_format, TorchFormat):
        return _compiled(weights)
    if entry := _cached(model_format, spec):
        weights = _size(entry.iterdir())
    is_converted = entry and model_format.is_cached
    return _compiled(weights) if is_converted else _after_child(_TORCH_CHILD, weights)


def _compiled(weights: int) -> Footprint:
    kept = weights + min(weights // 4, 32 * MIB) + MIB
    return Footprint(kept, peak=kept + weights // 4, least_peak=kept)


def _on_torch(weights: int) -> Footprint:
    kept = weights + (0 if "torch" in sys.modules else _TORCH)
    return Footprint(kept, peak=kept + weights, least_peak=kept, converts=True)


def _after_child(libraries: int, weights: int) -> Footprint:
    peak = libraries + 4 * weights
    return Footprint(_compiled(weights).kept, peak, libraries + weights, converts=True)


def _cached(model_format: Format, spec: ModelSpec, suffix: str = "") -> Path | None:
    folder = spec.run.cache_dir
    entry = folder and folder / (key_for(model_format, spec) + suffix)
    return entry if entry and entry.exists() else None


def _size(files: Iterable[Path]) -> int:
    """Without a converted text tower, whose memory the first text claims."""
    return sum(file.stat().st_size for file in files if file.name not in TEXT_FILES)
