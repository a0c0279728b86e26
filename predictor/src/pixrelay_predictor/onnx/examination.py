"""Probes a file on ONNX Runtime, and checks that OpenVINO gives the same answers.

Either may crash on a file, so this runs in a child process.
"""

from contextlib import suppress
from dataclasses import replace

import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.resolver import resolve
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph
from pixrelay_predictor.analysis.probing import Trial, check_contract
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.onnxruntime_engine import OnnxRuntimeEngine, OnnxRuntimeError
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core, gist
from pixrelay_predictor.onnx.analysis import Describe, analysed, check_tensors
from pixrelay_predictor.onnx.operators import fault_at_ties, fault_in_onnxruntime, fault_in_openvino
from pixrelay_predictor.onnx.verdict import ConversionPlan, UncheckedError, Verdict
from pixrelay_predictor.openvino.batch_shapes import (
    checked_batches,
    gains_from_batches,
    has_large_rows,
)
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError
from pixrelay_predictor.openvino.proof import further_trials, proved
from pixrelay_predictor.spec import ModelSpec

_AGREES = "its answers agree with ONNX Runtime's"
_INEXACT = {"FP64", "BF16", "BYTES"}


def examine(
    graph: OnnxGraph, describe: Describe, spec: ModelSpec, *, on_onnxruntime: bool
) -> Verdict:
    """Without `on_onnxruntime`, OpenVINO is its own reference. Raises UncheckedError."""
    check_tensors(graph)
    plain = _onnxruntime(graph) if on_onnxruntime else _openvino(graph)
    verdict, trials = analysed(graph, plain, describe, spec)
    verdict = replace(verdict, facts=verdict.facts.observing(is_checked=on_onnxruntime))
    info = resolve(spec.name, verdict.facts, spec.overrides)
    check_contract(info, trials)
    if spec.run.engine == "onnxruntime":
        return verdict
    try:
        _check_hidden_differences(graph, verdict, info, asked=spec.run.engine == "openvino")
        plan = _proved_plan(graph, verdict, info, verdict.adapted(plain), trials, spec)
    except NotConvertibleError as error:
        objection = str(error)
    except (RuntimeError, ValueError) as error:
        objection = f"it fails there: {gist(error)}"
    else:
        reason = "--engine" if spec.run.engine == "openvino" else _AGREES
        return replace(verdict, facts=verdict.facts.noting(engine=reason), plan=plan)
    if not on_onnxruntime:
        raise StartupError(f"ONNX Runtime can't run it, nor can OpenVINO, as {objection}")
    return replace(verdict, objection=objection)


def _onnxruntime(graph: OnnxGraph) -> Engine:
    try:
        if not (problem := fault_in_onnxruntime(graph)):
            return OnnxRuntimeEngine(str(graph.path))
    except OnnxRuntimeError as error:
        problem = str(error)
    raise UncheckedError(f"ONNX Runtime can't run it: {problem}")


def _openvino(graph: OnnxGraph) -> Engine:
    try:
        names = [value.name for value in graph.outputs]
        return OpenVinoEngine(core().read_model(graph.path), names, "FP32", None)
    except RuntimeError as error:
        raise StartupError(f"ONNX Runtime can't run it, nor can OpenVINO: {gist(error)}") from None


def _check_hidden_differences(
    graph: OnnxGraph, verdict: Verdict, info: ModelInfo, *, asked: bool
) -> None:
    """Refuses a file on which OpenVINO may differ from ONNX Runtime in ways that trials miss."""
    if fault := fault_in_openvino(graph) or (not info.box_layout and fault_at_ties(graph)):
        raise NotConvertibleError(fault)
    for spec in (*info.inputs, *verdict.facts.observed.outputs):
        if spec.dtype in _INEXACT:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it would not keep exact")
    if asked:
        return
    # OpenVINO narrows INT64 to 32 bits, and raises no error for an index that is out of range.
    exact = ("FP32", "FP16", "UINT8") if info.recipe else ("FP32", "FP16")
    for spec in info.inputs:
        if spec.dtype not in exact:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it handles differently")
    for node in graph.all_nodes():
        if node.domain == "com.microsoft" or node.op_type.startswith("QLinear"):
            raise NotConvertibleError(f"its {node.op_type} was made for ONNX Runtime")


def _proved_plan(
    file: OnnxGraph,
    verdict: Verdict,
    info: ModelInfo,
    reference: Engine,
    trials: list[Trial],
    spec: ModelSpec,
) -> ConversionPlan:
    asked = spec.run.engine == "openvino"
    name = "ONNX Runtime" if verdict.facts.observed.is_checked else "itself"
    # Only a user who chose OpenVINO accepts the coarser rounding of a quantized file.
    is_quantized = asked and any(node.op_type == "QuantizeLinear" for node in file.all_nodes())

    def prove(plan: ConversionPlan) -> ConversionPlan:
        conversion = verdict.conversion(graph, plan)
        further = further_trials(reference, info, conversion, trials[0], spec.trial_photo)
        served, engine = proved(conversion, info, [*trials, *further], name, asked=asked)
        _rehearse(served, engine, spec.run.precision)
        return replace(plan, outputs=tuple(served.output_names), rewrites=served.rewrites)

    graph = verdict.graph_of(str(file.path))
    plan = ConversionPlan(quantization="INT8" if is_quantized and info.recipe else None)
    if _is_faster_row_by_row(graph, verdict):
        with suppress(NotConvertibleError, RuntimeError):
            return prove(replace(plan, rows=1))
    return prove(plan)


def _is_faster_row_by_row(graph: ov.Model, verdict: Verdict) -> bool:
    has_free_rows = verdict.facts.observed.batches and not verdict.fixed_rows
    return has_free_rows and has_large_rows(verdict.inputs) and not gains_from_batches(graph)


def _rehearse(served: Conversion, engine: OpenVinoEngine, precision: str) -> None:
    """Runs the other forms of the graph that serving compiles, in case one of them crashes."""
    if precision != "FP32":
        engine = served.engine(precision)
        engine.run(served.sample(), alone=True)
    if served.fixed_rows == 1 and served.facts.observed.max_rows != 1:
        checked_batches(served, precision, served.for_any_rows(engine), served.sample())
