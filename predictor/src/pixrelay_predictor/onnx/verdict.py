"""A verdict records what examining an ONNX file found, and how to serve it. It is cached."""

from dataclasses import dataclass, replace

import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.analysis.probing import Shapes, sample
from pixrelay_predictor.artifact import Artifact, LoadedModel, batch_limit
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.openvino_engine import core
from pixrelay_predictor.onnx.fills import Fill, Filled, fill_graph
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError
from pixrelay_predictor.spec import RunOptions

# A verdict depends on these libraries' versions. The last two, if installed, read the sidecars.
LIBRARIES = ("pixrelay", "openvino", "onnxruntime", "onnx", "timm", "transformers")


class UncheckedError(StartupError):
    """ONNX Runtime can't run the file, or would answer wrongly."""


@dataclass(frozen=True)
class ConversionPlan:
    """How OpenVINO's graph is made from the file."""

    rows: int | None = None  # the batch size that it is fixed to
    quantization: str | None = None
    outputs: tuple[str, ...] = ()  # empty: all of them
    rewrites: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Verdict:
    facts: Facts
    inputs: tuple[TensorSpec, ...]  # what it was tried on
    sample_shapes: Shapes
    fixed_rows: int | None  # the file's fixed batch size, if it can be adapted to any other
    fills: tuple[Fill, ...]
    made_with: dict[str, str]
    plan: ConversionPlan | None = None  # the one whose graph agreed with the reference
    objection: str = ""  # why there is no such plan

    def on_openvino(self, file: str) -> OpenVinoArtifact:
        """Raises NotConvertibleError."""
        if self.plan is None:
            raise NotConvertibleError(self.objection)
        return OpenVinoArtifact(self.conversion(self.graph_of(file), self.plan))

    def graph_of(self, file: str) -> ov.Model:
        graph = core().read_model(file)
        if self.fills:
            fill_graph(graph, self.fills)
        return graph

    def conversion(self, graph: ov.Model, plan: ConversionPlan) -> Conversion:
        rows, shapes = plan.rows or self.fixed_rows, self.sample_shapes
        if plan.rows:
            graph = graph.clone()
            graph.reshape({i: [rows, *spec.shape[1:]] for i, spec in enumerate(self.inputs)})
        shapes = tuple((rows, *shape[1:]) for shape in shapes) if rows else shapes
        whole = Conversion(
            graph, self.facts, self.inputs, shapes, plan.quantization, self.made_with
        )
        served = whole.with_only_outputs(plan.outputs) if plan.outputs else whole
        return replace(served, rewrites=plan.rewrites)

    def adapted(self, engine: Engine) -> Engine:
        """Wraps an engine that runs the file as it is, so that it takes `inputs`."""
        engine = Filled(engine, self.fills) if self.fills else engine
        return FixedRows(engine, self.fixed_rows) if self.fixed_rows else engine


class OnnxRuntimeArtifact(Artifact):
    def __init__(self, file: str, verdict: Verdict, reason: str, device: str = "cpu") -> None:
        self._file, self._verdict, self._device = file, verdict, device
        self.facts = verdict.facts.noting(engine=reason)
        self.has_lean_engine = device == "cpu"

    def describe(self, info: ModelInfo, run: RunOptions) -> ModelInfo:
        if run.precision != "FP32":
            raise StartupError(
                f"it runs on ONNX Runtime ({self.facts.origins['engine']}), which computes in the "
                f"file's own types; leave --precision {run.precision} out"
            )
        rows = batch_limit(info, self.facts.observed, run, self._device)
        return replace(info, platform="onnxruntime", max_batch_size=rows)

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        from pixrelay_predictor.engines.onnxruntime_engine import OnnxRuntimeEngine

        info, verdict = self.describe(info, run), self._verdict
        is_lean = run.is_lean and self.has_lean_engine
        engine = OnnxRuntimeEngine(self._file, device=self._device, is_lean=is_lean)
        engine.prepare_lanes()
        noise = sample(verdict.inputs, verdict.sample_shapes)
        return LoadedModel(info, verdict.adapted(engine), self, noise, self._device)
