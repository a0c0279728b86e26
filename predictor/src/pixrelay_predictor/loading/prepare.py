"""Opens a model, and runs it on OpenVINO if that gives the same answers as the reference.

The reference is torch for a module, and ONNX Runtime for an ONNX file. It is imported only to check
a conversion that is not in the cache, or to serve a model that OpenVINO can't.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pixrelay.errors import StartupError
from pixrelay.process.user_code import LOADING_CODE
from pixrelay.resolver import resolve
from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.engines.devices import choose_device
from pixrelay_predictor.formats.base import Format, ReadyFormat, TorchFormat
from pixrelay_predictor.formats.onnx_file import OnnxFile
from pixrelay_predictor.loading.cache import conversion_entry, fetch, keep
from pixrelay_predictor.loading.subprocess import in_subprocess
from pixrelay_predictor.loading.verdicts import verdict_on
from pixrelay_predictor.onnx.verdict import OnnxRuntimeArtifact, Verdict
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import NotConvertibleError
from pixrelay_predictor.openvino.detector import DetectorArtifact, has_parts
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

if TYPE_CHECKING:
    from pixrelay_predictor.pytorch.eager import Eager

log = logging.getLogger(__name__)

# Why each cache entry's conversion failed, so that a reload doesn't try again.
_objections: dict[Path, str] = {}


def prepare(model_format: Format, spec: ModelSpec, spare: float = math.inf) -> Artifact:
    """`spare` is the bytes of memory that are free for its activations."""
    if isinstance(model_format, OnnxFile):
        return _from_onnx(model_format, spec)
    if spec.run.engine == "onnxruntime":
        raise StartupError(
            f"--engine onnxruntime runs only ONNX files, and {spec.location} is none; leave it out"
        )
    if isinstance(model_format, TorchFormat):
        return _from_module(model_format, spec, spare)
    assert isinstance(model_format, ReadyFormat)
    return model_format.open(spec)


def _chosen(
    spec: ModelSpec,
    reference: str,
    on_openvino: Callable[[], Artifact],
    on_reference: Callable[[str], Artifact],
) -> Artifact:
    """Tries OpenVINO, then the engine named `reference`. `on_reference` gets the reason to log."""
    if spec.run.engine == reference:
        return on_reference("--engine")
    try:
        return on_openvino()
    except NotConvertibleError as error:
        reason = f"OpenVINO can't serve it, as {error}"
        if spec.run.engine == "openvino":
            raise StartupError(f"{reason}; serve it with --engine {reference}") from None
        log.warning("%s runs on %s, not OpenVINO, as %s", spec.name, reference, error)
    return on_reference(reason)


def _from_onnx(model_format: OnnxFile, spec: ModelSpec) -> Artifact:
    if spec.run.engine == "torch":
        raise StartupError(f"{spec.location} is an ONNX file: it runs on OpenVINO or ONNX Runtime")
    verdict, file = verdict_on(model_format, spec), spec.location
    if (device := choose_device(spec.run, partial(_onnx_problem, verdict, spec))) != "cpu":
        return OnnxRuntimeArtifact(file, verdict, "there is a GPU", device)
    on_reference = partial(OnnxRuntimeArtifact, file, verdict)
    return _chosen(spec, "onnxruntime", partial(verdict.on_openvino, file), on_reference)


def _onnx_problem(verdict: Verdict, spec: ModelSpec, device: str) -> str | None:
    """Why ONNX Runtime can't serve the file on that GPU, if it can't."""
    from pixrelay_predictor.engines.onnxruntime_engine import has_cuda_provider
    from pixrelay_predictor.onnx.gpu import check_on_gpu

    if not has_cuda_provider():
        return "ONNX Runtime has no CUDA provider (install onnxruntime-gpu in its place)"
    if spec.run.precision != "FP32":
        return f"ONNX Runtime computes in the file's own types, not in {spec.run.precision}"
    try:
        in_subprocess(partial(check_on_gpu, verdict, spec, device))
    except StartupError as error:
        return f"ONNX Runtime fails there ({error})"
    return None


def _from_module(model_format: TorchFormat, spec: ModelSpec, spare: float) -> Artifact:
    device = choose_device(spec.run)
    eager = cache(partial(_eager, model_format, spec, device))
    if device != "cpu":
        return _with_reason(eager(), "there is a GPU")

    def on_openvino() -> Artifact:
        artifact = _on_openvino(model_format, spec, eager)
        if not has_parts(artifact.conversion.graph):
            return artifact
        load = partial(_module, model_format, spec)
        return DetectorArtifact(artifact.conversion, load, spare, is_only_model=spec.is_only_model)

    return _chosen(spec, "torch", on_openvino, lambda reason: _with_reason(eager(), reason))


def _on_openvino(
    model_format: TorchFormat, spec: ModelSpec, eager: Callable[[], "Eager"]
) -> OpenVinoArtifact:
    if not (entry := conversion_entry(model_format, spec)):
        return _converted(eager(), spec)
    if cached := fetch(entry):
        log.info("%s: using the conversion in %s", spec.name, entry)
        return cached
    if spec.joins_other_models:
        if entry in _objections:
            raise NotConvertibleError(_objections[entry])
        try:
            in_subprocess(partial(_convert_into, entry, model_format, spec))
        except NotConvertibleError as error:
            _objections[entry] = str(error)
            raise
        return folder.read(entry)
    artifact = _converted(eager(), spec)
    try:
        keep(artifact.conversion, spec, entry)
    except StartupError as error:
        log.warning("%s", error)
    return artifact


def _convert_into(entry: Path, model_format: TorchFormat, spec: ModelSpec) -> None:
    artifact = _converted(_eager(model_format, spec, "cpu"), spec)
    keep(artifact.conversion, spec, entry)


def _module(model_format: TorchFormat, spec: ModelSpec) -> TorchModel:
    from pixrelay_predictor.pytorch.eager import opened

    with LOADING_CODE:
        return opened(model_format.load_module, spec, "cpu")


def _eager(model_format: TorchFormat, spec: ModelSpec, device: str) -> "Eager":
    from pixrelay_predictor.pytorch.eager import analysed

    with LOADING_CODE:  # torch's seeds, thread counts and patches are process-wide
        return analysed(model_format.load_module, spec, device)


def _converted(eager: "Eager", spec: ModelSpec) -> OpenVinoArtifact:
    from pixrelay_predictor.openvino.convert import convert
    from pixrelay_predictor.openvino.convert_texts import with_text_tower

    asked = spec.run.engine == "openvino"
    eager = _with_reason(eager, "--engine" if asked else "its answers agree with torch's")
    info = resolve(spec.name, eager.facts, spec.overrides)
    photos = convert(eager, info, spec.trial_photo, asked=asked)
    return with_text_tower(photos, eager.texts if info.text_tower else None, spec.name)


def _with_reason(eager: "Eager", reason: str) -> "Eager":
    """Notes why its engine was chosen, for the log."""
    return replace(eager, facts=eager.facts.noting(engine=reason))
