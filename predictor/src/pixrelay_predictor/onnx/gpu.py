"""Tries an ONNX file on ONNX Runtime's CUDA provider, against its CPU provider."""

from pixrelay.errors import StartupError
from pixrelay.resolver import resolve
from pixrelay_predictor.analysis.photos import trial_photos, with_photo
from pixrelay_predictor.analysis.probing import attempt, disagreement, sample
from pixrelay_predictor.engines.onnxruntime_engine import OnnxRuntimeEngine
from pixrelay_predictor.onnx.verdict import Verdict
from pixrelay_predictor.spec import ModelSpec

_ROUNDING = 1e-3  # cuDNN chooses among ways to convolve, which round differently


def check_on_gpu(verdict: Verdict, spec: ModelSpec, device: str) -> None:
    """Compares the GPU's answers with the CPU's. That may crash, so call it in a child process."""
    on_gpu = verdict.adapted(OnnxRuntimeEngine(spec.location, device=device))
    on_cpu = verdict.adapted(OnnxRuntimeEngine(spec.location))
    info = resolve(spec.name, verdict.facts, spec.overrides)
    noise = sample(verdict.inputs, verdict.sample_shapes)
    photos = (with_photo(noise, each, info.recipe) for each in trial_photos(spec.trial_photo))
    if problem := disagreement(on_gpu, (attempt(on_cpu, each) for each in photos), _ROUNDING, info):
        raise StartupError(f"it disagrees with the CPU {problem}")
