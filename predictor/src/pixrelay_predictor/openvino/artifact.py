"""Compiles a conversion for serving."""

import logging
from dataclasses import replace
from functools import partial

from pixrelay.model.info import ModelInfo
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, with_photo
from pixrelay_predictor.analysis.precision import check_precision
from pixrelay_predictor.artifact import Artifact, LoadedModel, batch_limit
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.engines.timing import log_precision_gain
from pixrelay_predictor.openvino.batch_shapes import TimedRows
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.proof import served_part, with_proved_rewrites
from pixrelay_predictor.spec import RunOptions

log = logging.getLogger(__name__)


class OpenVinoArtifact(Artifact):
    def __init__(self, conversion: Conversion, in_fp32: OpenVinoEngine | None = None) -> None:
        """`in_fp32` is its engine, if a check has compiled that already."""
        self.conversion, self.facts = conversion, conversion.facts
        self._in_fp32 = in_fp32

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        served = served_part(replace(self.conversion, facts=self.facts), info)
        in_fp32 = self._in_fp32 if served.graph is self.conversion.graph else None
        if served.rewrites is None:
            served, in_fp32 = with_proved_rewrites(served, info, in_fp32)
        precision = run.precision
        sample = with_photo(served.sample(), SAMPLE_PHOTO.read_bytes(), info.recipe)
        compiled = in_fp32 if in_fp32 and precision == "FP32" else served.engine(precision)
        if not compiled.has_its_precision:
            log.warning("this processor has no %s arithmetic, so OpenVINO uses FP32", precision)
        if precision != "FP32":
            in_fp32 = in_fp32 or served.engine()
            check_precision(info.name, precision, compiled, in_fp32, sample)
            log_precision_gain(info.name, precision, compiled, in_fp32, sample)
        rows = batch_limit(info, self.facts.observed, run, "cpu")
        engine, batch_trial = served.for_any_rows(compiled), None
        if rows > 1 and served.fixed_rows == 1:
            engine = TimedRows(compiled)
            batch_trial = partial(engine.choose, info.name, served, precision, sample)
        platform = "openvino_int8" if served.quantization else "openvino"
        info = replace(info, platform=platform, max_batch_size=rows)
        tune = partial(compiled.tune, sample, batch_trial)
        return LoadedModel(info, engine, OpenVinoArtifact(served), sample, start_tuning=tune)
