"""Learns what a file does but does not state, from its operators and by running it."""

from collections.abc import Callable
from dataclasses import replace

from onnx import TensorProto, ValueInfoProto, helper

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import Overrides
from pixrelay.resolver import resolve, resolve_inputs, resolve_task
from pixrelay.tasks import task_of
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph, shape_of
from pixrelay_predictor.analysis.onnx_scores import is_plain_in, is_squashed_in
from pixrelay_predictor.analysis.probing import Trial, attempt, difference, probe, shapes_in
from pixrelay_predictor.analysis.scores import with_observed_scores
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.onnx.fills import Fill, Filled, fills_for
from pixrelay_predictor.onnx.operators import layer_in_training
from pixrelay_predictor.onnx.verdict import LIBRARIES, Verdict
from pixrelay_predictor.openvino.conversion import installed
from pixrelay_predictor.spec import ModelSpec

# Adds what a file's metadata or sidecars say to facts that so far hold only its inputs.
Describe = Callable[[Facts, OnnxGraph, ModelSpec], Facts]

_SERVED_TYPES = {
    *("BOOL", "STRING", "FLOAT16", "FLOAT", "DOUBLE"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
}
_SIZED_BY_VALUES = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "Loop", "If"}


def check_tensors(graph: OnnxGraph) -> None:
    if not graph.inputs:
        raise StartupError("it takes no input")
    for value in (*graph.inputs, *graph.outputs):
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            raise StartupError(f"{value.name} is a {kind.removesuffix('_type')}, not a tensor")
        name = TensorProto.DataType.Name(value.type.tensor_type.elem_type)
        if kind and name not in _SERVED_TYPES:
            raise StartupError(f"{value.name} is {name}; export it with FP32 inputs and outputs")
    for value in graph.inputs:
        if shape_of(value) is None:
            raise StartupError(f"it states no shape for {value.name}; export it with one")


def analysed(
    graph: OnnxGraph, engine: Engine, describe: Describe, spec: ModelSpec
) -> tuple[Verdict, list[Trial]]:
    """`engine` runs the file as it is. The verdict says nothing of OpenVINO yet."""
    if layer := layer_in_training(graph):
        raise StartupError(
            f"it was saved in training mode, so its {layer} would change the answers; "
            "call eval() on the model before exporting it"
        )
    inputs, overrides = tuple(map(_spec_of, graph.inputs)), spec.overrides
    if len(inputs) == 1 or _has_own_tensors(overrides):
        return _probed(graph, engine, describe(Facts(inputs=inputs), graph, spec), (), spec)
    if overrides.task != "raw" and (fills := fills_for(inputs, engine)):
        stated = describe(Facts(inputs=inputs[:1]), graph, spec)
        verdict, trials = _probed(graph, engine, _with_task(stated, fills, overrides), fills, spec)
        if _is_served_for_photos(verdict, spec):
            return verdict, trials
    return _with_further_inputs(graph, engine, inputs, spec)


def _spec_of(value: ValueInfoProto) -> TensorSpec:
    dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return TensorSpec(str(dtype), shape_of(value) or (), name=value.name)


def _has_own_tensors(overrides: Overrides) -> bool:
    """Whether the user says that a hook or the callers make every input."""
    return overrides.has_hook or any(len(edit.inputs or ()) > 1 for edit in overrides.edits)


def _with_task(stated: Facts, fills: tuple[Fill, ...], overrides: Overrides) -> Facts:
    """A model that takes the image's size is served as a detector, given a recipe or labels."""
    model = resolve_inputs(stated, overrides)
    is_for_photos = model.labels or (model.recipe and not model.has_unknown_levels)
    has_size = any(fill.kind != "mask" for fill in fills)
    if has_size and is_for_photos and overrides.allows("detection"):
        return stated.decided("its boxes follow the size that it is given", task="detection")
    return stated


def _is_served_for_photos(verdict: Verdict, spec: ModelSpec) -> bool:
    info = resolve(spec.name, verdict.facts, spec.overrides)
    if info.task == "raw" or not info.recipe:
        return False
    # A mask of ones would make the padding a part of the photo.
    is_padded = info.recipe.mode in ("pad", "corner")
    return not (is_padded and any(fill.kind == "mask" for fill in verdict.fills))


def _with_further_inputs(
    graph: OnnxGraph, engine: Engine, inputs: tuple[TensorSpec, ...], spec: ModelSpec
) -> tuple[Verdict, list[Trial]]:
    """For a model that needs more inputs than the photo. It has a recipe only if one is stated."""
    problem = f"it takes {' and '.join(each.name for each in inputs)}, and a photo gives only one"
    stated, overrides = Facts(inputs=inputs, recipe_problem=problem), spec.overrides
    verdict, trials = _probed(graph, engine, stated, (), spec)
    model = resolve_task(verdict.facts, overrides)
    is_for_photos = overrides.labels or overrides.task not in (None, "raw")
    # Callers may send the other tensors beside a classifier's photos.
    if task_of(model).is_spatial if model.recipe else is_for_photos and not model.has_stated_inputs:
        raise StartupError(
            f"{problem}. Make them in a hook (--preprocess); or, if callers send them all, state "
            "them as its inputs in a file for --config"
        )
    return verdict, trials


def _probed(
    graph: OnnxGraph, plain: Engine, stated: Facts, fills: tuple[Fill, ...], spec: ModelSpec
) -> tuple[Verdict, list[Trial]]:
    rows = _fixed_rows(graph, stated.inputs)
    facts, trials = probe(Filled(plain, fills) if fills else plain, stated, spec, rows)
    verdict = Verdict(
        facts=facts,
        inputs=resolve_inputs(facts, spec.overrides).inputs,
        sample_shapes=shapes_in(trials[0].inputs),
        fixed_rows=None if facts.inputs == stated.inputs else rows,
        fills=fills,
        made_with=installed(LIBRARIES),
    )
    engine = verdict.adapted(plain)
    if problem := difference(attempt(engine, trials[0].inputs).outputs, trials[0].outputs):
        raise StartupError(f"two runs of it disagree ({problem}); export it with nothing random")
    squashed = [name for name in trials[0].outputs if is_squashed_in(graph, name)]
    logits = [name for name in trials[0].outputs if is_plain_in(graph, name)]
    facts = with_observed_scores(facts, engine, trials[0], squashed, logits)
    # An exported NMS loop is unrolled for a fixed batch size, which the trials can't detect.
    if any(node.op_type == "NonMaxSuppression" for node in graph.all_nodes()):
        facts = facts.observing(max_rows=1)
    return replace(verdict, facts=facts), trials


def _fixed_rows(graph: OnnxGraph, inputs: tuple[TensorSpec, ...]) -> int | None:
    """The fixed first dimension that all inputs and outputs share, if there is one."""
    outputs = [graph.shape(value.name) or () for value in graph.outputs]
    if not (all(len(spec.shape) > 1 for spec in inputs) and all(outputs)):
        return None
    rows = inputs[0].shape[0]
    firsts = {shape[0] for shape in outputs}
    # Exporters mark a size as dynamic when they can't infer it, so let the trials decide.
    if not any(node.op_type in _SIZED_BY_VALUES for node in graph.all_nodes()):
        firsts.discard(-1)
    return rows if rows > 0 and {rows} == firsts | {spec.shape[0] for spec in inputs} else None
