"""Gets the verdict on an ONNX file (see `onnx/verdict.py`), from the cache or a child process.

An engine may crash on a file, so the server uses one only after a child has run the file on it.
"""

import logging
from dataclasses import replace
from functools import partial

from pixrelay.errors import StartupError
from pixrelay_predictor.formats.onnx_file import OnnxFile
from pixrelay_predictor.loading.cache import fetch_verdict, keep_verdict, verdict_entry
from pixrelay_predictor.loading.subprocess import CrashError, in_subprocess
from pixrelay_predictor.onnx.verdict import UncheckedError, Verdict
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


def verdict_on(model_format: OnnxFile, spec: ModelSpec) -> Verdict:
    entry = verdict_entry(model_format, spec)
    if entry and (verdict := fetch_verdict(entry)):
        log.info("%s: using the verdict in %s", spec.name, entry)
    else:
        verdict = _examined(model_format, spec)
        if entry and entry == verdict_entry(model_format, spec):  # or else the file was replaced
            keep_verdict(verdict, spec, entry)
    if not verdict.facts.observed.is_checked:
        log.warning("%s: ONNX Runtime can't run it, so nothing has checked its answers", spec.name)
    return verdict


def _examined(model_format: OnnxFile, spec: ModelSpec) -> Verdict:
    try:
        return _checked(model_format, spec)
    except UncheckedError as error:
        if spec.run.engine != "openvino":
            raise StartupError(
                f"{error}; --engine openvino tries it with nothing to check its answers against"
            ) from None
    return in_subprocess(partial(model_format.examine, spec, on_onnxruntime=False))


def _checked(model_format: OnnxFile, spec: ModelSpec) -> Verdict:
    """After a crash, tries again without OpenVINO, to learn which engine caused it."""
    try:
        return in_subprocess(partial(model_format.examine, spec))
    except CrashError as crash:
        if spec.run.engine == "onnxruntime":
            raise UncheckedError(f"ONNX Runtime crashes on it ({crash})") from None
        alone = replace(spec, run=replace(spec.run, engine="onnxruntime"))
        return replace(_checked(model_format, alone), objection=f"it crashes there ({crash})")
