"""Compiles a conversion for serving."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial

from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Tensors
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, with_photo
from pixrelay_predictor.analysis.precision import check_precision
from pixrelay_predictor.artifact import Artifact, LoadedModel, batch_limit
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.engines.timing import log_precision_gain
from pixrelay_predictor.openvino.batch_shapes import RowsOrBatches, in_batches, timed_batches
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.proof import served_part, with_proved_rewrites
from pixrelay_predictor.openvino.text_tower import OpenVinoTexts
from pixrelay_predictor.openvino.tuning import has_vnni
from pixrelay_predictor.spec import RunOptions

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What this process has found out about a folder's files, so that a reload repeats nothing."""

    is_whole: bool = False  # they match their checksums
    facts: Facts | None = None  # with the facts that a folder from before 0.3.0 lacks
    rewrites: dict[tuple[str, ...], tuple[str, ...] | None] = field(default_factory=dict)
    gains_from_batches: dict[str, bool] = field(default_factory=dict)  # by precision


class OpenVinoArtifact(Artifact):
    has_lean_engine = True

    def __init__(
        self,
        conversion: Conversion,
        in_fp32: OpenVinoEngine | None = None,
        findings: Findings | None = None,
    ) -> None:
        """`in_fp32` is its engine, if a check has compiled that already."""
        self.conversion, self.facts = conversion, conversion.facts
        self._in_fp32, self._findings = in_fp32, findings or Findings()

    @property
    def texts(self) -> OpenVinoTexts | None:
        return self.conversion.texts

    def describe(self, info: ModelInfo, run: RunOptions) -> ModelInfo:
        platform = "openvino_int8" if self.conversion.quantization else "openvino"
        rows = batch_limit(info, self.facts.observed, run, "cpu")
        return replace(info, platform=platform, max_batch_size=rows)

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        tuned = self._tuned_precision(info.name)
        precision = tuned if run.precision == "FP32" else run.precision
        served, in_fp32 = self._proved_part(info, run)
        sample = with_photo(served.sample(), SAMPLE_PHOTO.read_bytes(), info.recipe)
        compiled = in_fp32 if precision == "FP32" and not run.is_lean else None
        compiled = compiled or served.engine(precision, is_lean=run.is_lean)
        if not compiled.has_its_precision:
            log.warning("this processor has no %s arithmetic, so OpenVINO uses FP32", precision)
        if precision != tuned and not run.is_repeat:
            in_fp32 = in_fp32 or served.engine(is_lean=run.is_lean)
            check_precision(info.name, precision, compiled, in_fp32, sample)
            if not run.is_lean:
                log_precision_gain(info.name, precision, compiled, in_fp32, sample)
        info = self.describe(info, run)
        engine, add_batches = served.for_any_rows(compiled), None
        if info.max_batch_size > 1 and served.fixed_rows == 1 and served.tuning.rows != 1:
            engine = RowsOrBatches(compiled)
            add_batches = partial(self._add_batches, engine, info.name, served, precision, sample)
        tune = partial(compiled.tune, sample, add_batches)
        artifact = OpenVinoArtifact(served, findings=self._findings)
        return LoadedModel(info, engine, artifact, sample, start_tuning=tune)

    def _tuned_precision(self, name: str) -> str:
        tuning = self.conversion.tuning
        if self.conversion.quantization and not tuning.processor and not has_vnni():
            log.warning(
                "%s: INT8 may overflow on this processor, which lacks VNNI, and the model doesn't "
                "say what it was made for; run pixrelay optimize on the original model here",
                name,
            )
        return tuning.precision_here(name)

    def _proved_part(
        self, info: ModelInfo, run: RunOptions
    ) -> tuple[Conversion, OpenVinoEngine | None]:
        served = served_part(replace(self.conversion, facts=self.facts), info)
        in_fp32 = self._in_fp32 if served.graph is self.conversion.graph else None
        if served.rewrites is not None or run.is_lean:
            return served, in_fp32
        if (outputs := tuple(served.output_names)) in self._findings.rewrites:
            return replace(served, rewrites=self._findings.rewrites[outputs]), None
        served, in_fp32 = with_proved_rewrites(served, info, in_fp32)
        self._findings.rewrites[outputs] = served.rewrites
        return served, in_fp32

    def _add_batches(
        self, engine: RowsOrBatches, name: str, served: Conversion, precision: str, row: Tensors
    ) -> None:
        gains = self._findings.gains_from_batches
        if rows := served.tuning.rows:
            engine.add(in_batches(served, precision, rows))
        elif precision not in gains:
            batches = timed_batches(name, served, precision, engine.for_one_row, row)
            gains[precision] = bool(batches)
            if batches:
                engine.add(batches)
        elif gains[precision]:
            engine.add(in_batches(served, precision))
