"""Converts a torch module to OpenVINO, and refuses any result that might answer differently."""

from dataclasses import replace
from pathlib import Path

import openvino as ov

from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Tensors
from pixrelay_predictor.analysis.probing import shapes_in
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.batch_shapes import gains_from_batches, has_large_rows
from pixrelay_predictor.openvino.capture import capture, outside_calls, reads_values
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError, installed
from pixrelay_predictor.openvino.convert_detector import graph_of_parts, prove_parts
from pixrelay_predictor.openvino.proof import further_trials, proved
from pixrelay_predictor.pytorch.detectors import PaddedBoxes
from pixrelay_predictor.pytorch.eager import Eager

_LIBRARIES = ("pixrelay", "openvino", "torch", "torchvision", "timm", "transformers")
_UNSUPPORTED = {"FP64", "FP16", "BF16", "BYTES"}


def convert(eager: Eager, info: ModelInfo, photo: Path | None, *, asked: bool) -> OpenVinoArtifact:
    """`asked` says that the user chose OpenVINO. Raises NotConvertibleError."""
    _check_types(eager, info)
    try:
        if not asked:
            _check_hidden_differences(eager, info)
        is_detector = isinstance(eager.model.module, PaddedBoxes)
        graph, example = (
            (graph_of_parts(eager), eager.example()) if is_detector else _graph(eager, info)
        )
        if not asked and any(op.get_type_name().endswith("DFT") for op in graph.get_ops()):
            raise NotConvertibleError("its Fourier transform would be quadratic at most lengths")
        conversion = Conversion(
            graph, eager.facts, info.inputs, shapes_in(example), made_with=installed(_LIBRARIES)
        )
        if is_detector:
            prove_parts(eager, conversion, info, photo)
            reason = f"{eager.facts.origins['engine']}, for its backbone and heads"
            return OpenVinoArtifact(replace(conversion, facts=eager.facts.noting(engine=reason)))
        further = further_trials(eager.engine(), info, conversion, eager.trials[0], photo)
        trials = [*eager.trials, *further]
        return OpenVinoArtifact(*proved(conversion, info, trials, "torch", asked=asked))
    except NotConvertibleError:
        raise
    except Exception as error:  # capturing runs the user's code
        raise NotConvertibleError(f"it does not convert: {gist(error)}") from error


def _check_types(eager: Eager, info: ModelInfo) -> None:
    inputs, outputs = info.inputs, eager.facts.observed.outputs
    if not outputs:
        raise NotConvertibleError("its outputs vary in number")
    for spec in (*inputs, *outputs):
        if spec.dtype in _UNSUPPORTED:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it would not keep exact")
    for spec in inputs:
        if not spec.enforce_shape:
            raise NotConvertibleError(f"the shape of {spec.name} is not enforced")


def _check_hidden_differences(eager: Eager, info: ModelInfo) -> None:
    """Refuses a model on which OpenVINO may differ from torch in ways that trials miss."""
    # OpenVINO narrows INT64 to 32 bits, and accepts an out-of-range index where torch raises.
    exact = ("FP32", "UINT8") if info.recipe else ("FP32",)
    for spec in info.inputs:
        if spec.dtype not in exact:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it handles differently")
    if calls := outside_calls(eager.model.module, eager.example()):
        raise NotConvertibleError(f"its Python code does more than compute (it calls {calls[0]})")


def _graph(eager: Eager, info: ModelInfo) -> tuple[ov.Model, Tensors]:
    """Returns the graph, and the inputs that it was captured on."""
    module, specs, batches = eager.model.module, info.inputs, eager.facts.observed.batches
    example, recipe = eager.example(), info.recipe
    # A detector may find nothing in any sample, and a graph of that would never find anything.
    detects = bool(info.box_layout)
    if not eager.model.branches_are_shortcuts and reads_values(module, example, or_selects=detects):
        raise NotConvertibleError("its Python code reads tensor values")
    # torch.export restricts a dynamic size to values like the example's, so we trace instead. But a
    # trace would freeze any branch on tensor values, so models with those are still exported.
    has_lengths = any(-1 in spec.shape[batches:] for spec in specs)
    trace = has_lengths and not eager.model.branches_are_shortcuts
    if batches and recipe and recipe.varies:  # such photos go one at a time
        rows = eager.model.fixed_rows or 1
        shapes = [(rows, *spec.shape[1:]) for spec in specs]
        return capture(module, example, shapes, trace=trace), example
    if eager.model.fixed_rows or (batches and has_large_rows(specs)):
        fixed = [array.shape for array in example.values()]
        graph = capture(module, example, fixed, trace=False)
        if eager.model.fixed_rows or not gains_from_batches(graph):
            return graph, example
    example = eager.trials[-1].inputs  # several rows, as torch.export treats a size of 1 as fixed
    return capture(module, example, [spec.shape for spec in specs], trace=trace), example
