"""Estimates the memory that a model will need, from the sizes of its files and before its load.

The figures are for a lean engine (see `model_memory.py`), which has one compiled copy. They leave
out memory-mapped files, whose pages the kernel can reclaim.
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
from pixrelay_predictor.loading.cache import conversion_entry, verdict_entry
from pixrelay_predictor.openvino.detector import activations_in
from pixrelay_predictor.openvino.text_tower import TEXT_FILES
from pixrelay_predictor.spec import ModelSpec

_TORCH = 250 * MIB  # to import it
_stopped_at: dict[tuple[str, int], int] = {}


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    kept: int  # while it serves
    peak: int  # while it loads, with the child process that converts it
    # A lower bound on `peak`, which is only a guess from file sizes. A load is refused only if this
    # much doesn't fit. If the child process then takes too much, it is stopped.
    least_peak: int
    needs_conversion: bool = False  # or must be opened, so that even its metadata takes `peak`
    copy: int = 0  # the part of `kept` that each further compiled copy would add


def estimate(spec: ModelSpec) -> Footprint:
    """It may read or download the model's files. Any failure is a StartupError."""
    with explained(spec):
        need = _from_files(spec)
        if not (need.needs_conversion and (reached := _stopped_at.get(_identity(spec)))):
            return need
    peak = max(need.peak, reached * 3 // 2)
    return replace(need, peak=peak, least_peak=max(need.least_peak, reached))


def remember_peak(spec: ModelSpec, reached: int) -> None:
    """Records the RSS at which a conversion was stopped, so that a retry waits for more room."""
    _stopped_at[_identity(spec)] = reached


def of_full_engine(lean: Footprint, measured: int = 0) -> Footprint:
    """Estimates a full engine's footprint from that of the lean engine.

    It adds a second compiled copy, a bounded amount for Winograd's weights and the copy for
    batches, and each lane's activations. If the lean engine `measured` more than its estimate, the
    excess is taken to be the activations of a large input, which every lane needs too.
    """
    for_a_lane = min(lean.copy // 8, 32 * MIB) + max(0, measured - lean.kept)
    bounded = min(2 * lean.copy, 128 * MIB)
    kept = lean.kept + lean.copy + bounded + (cpu_count() + 1) * for_a_lane
    return Footprint(kept, peak=kept + bounded // 2, least_peak=kept)


def _identity(spec: ModelSpec) -> tuple[str, int]:
    return spec.location, _weight_bytes(format_of(spec.location), spec)


def _weight_bytes(model_format: Format, spec: ModelSpec) -> int:
    return _size([spec.weights.file] if spec.weights else model_format.files(spec).weights)


def _from_files(spec: ModelSpec) -> Footprint:
    """The factors were measured on models of 45 to 330 MiB; stress/README.md has the figures."""
    model_format = format_of(spec.location)
    weights = _weight_bytes(model_format, spec)
    if isinstance(model_format, OnnxFile):
        # The weights inside the file are read into memory. External ones are mapped.
        need = _compiled(weights, beside=_size([Path(spec.location)]))
        if (entry := verdict_entry(model_format, spec)) and entry.exists():
            return need
        return _after_child(need, likely=150 * MIB + 5 * weights, least=50 * MIB + 2 * weights)
    if model_format.is_handler or spec.run.engine == "torch":
        kept = _torch() + weights
        return Footprint(kept, peak=kept + weights, least_peak=kept, needs_conversion=True)
    if not isinstance(model_format, TorchFormat):
        return _compiled(weights)
    if (entry := conversion_entry(model_format, spec)) and entry.exists():
        # A detector also keeps its torch module, which serves alone if the activations don't fit.
        activations = activations_in(entry)
        need = _compiled(_size(entry.iterdir()), _torch() + weights if activations else 0)
        return replace(need, peak=need.peak + activations)
    return _after_child(_compiled(weights), likely=600 * MIB + 2 * weights, least=_TORCH + weights)


def _compiled(weights: int, beside: int = 0) -> Footprint:
    copy = weights + min(weights // 4, 32 * MIB) + MIB  # repacked, with one batch's activations
    kept = copy + beside
    return Footprint(kept, peak=kept + min(weights // 4, 32 * MIB), least_peak=kept, copy=copy)


def _after_child(need: Footprint, *, likely: int, least: int) -> Footprint:
    """The child exits before compilation begins, so their peaks don't add up."""
    return replace(need, peak=likely, least_peak=max(least, need.kept), needs_conversion=True)


def _torch() -> int:
    return 0 if "torch" in sys.modules else _TORCH


def _size(files: Iterable[Path]) -> int:
    """Leaves out the text tower, whose memory is claimed when the first text arrives."""
    # Skip missing files, since the load itself gives a better error for them.
    return sum(f.stat().st_size for f in files if f.name not in TEXT_FILES and f.exists())
