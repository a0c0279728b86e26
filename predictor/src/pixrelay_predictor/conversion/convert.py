"""Converts a torch module to OpenVINO, and refuses any result that might answer differently."""

from collections.abc import Iterator
from contextlib import suppress

import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.imaging.geometry import place
from pixrelay.imaging.recipe import Recipe
from pixrelay.tensors import Tensors
from pixrelay_predictor.conversion.cache import installed
from pixrelay_predictor.conversion.capture import (
    NotConvertibleError,
    capture,
    outside_calls,
    reads_values,
)
from pixrelay_predictor.conversion.folder import Conversion
from pixrelay_predictor.conversion.graphs import (
    disagreement,
    gains_from_batches,
    has_large_rows,
)
from pixrelay_predictor.eager import Eager
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, gist
from pixrelay_predictor.formats.torchvision_detectors import PaddedBoxes
from pixrelay_predictor.probing import ROUNDING, Trial, among_others, attempt, sample

_LIBRARIES = ("pixrelay", "openvino", "torch", "torchvision", "timm", "transformers")
_UNSUPPORTED = {"FP64", "FP16", "BF16", "BYTES"}
_DETR_ROUNDING = 1e-3  # its decoder magnifies FP32's rounding to a tenth of this
_OBLONG_SIZES = ((288, 384), (352, 256))


def convert(eager: Eager, *, asked: bool) -> tuple[Conversion, OpenVinoEngine]:
    """The conversion and its FP32 engine. `asked` says that the user chose OpenVINO."""
    _check_contract(eager)
    try:
        if not asked:
            _check_hidden_differences(eager)
        graph, example = _graph(eager)
        if not asked and any(op.get_type_name().endswith("DFT") for op in graph.get_ops()):
            raise NotConvertibleError("its Fourier transform would be quadratic at most lengths")
        conversion = Conversion(
            graph,
            eager.model.stated,
            eager.info.inputs,
            eager.behaviour.outputs,
            sample_shapes=tuple(array.shape for array in example.values()),
            batches=eager.behaviour.batches,
            max_rows=eager.behaviour.max_rows,
            made_with=installed(_LIBRARIES),
        )
        engine = conversion.compile()
        trials = _parity_trials(eager, conversion)
        has_queries = any(spec.name == "pred_boxes" for spec in eager.behaviour.outputs)
        rounding = _DETR_ROUNDING if has_queries else ROUNDING
        if problem := disagreement(conversion.for_any_rows(engine), trials, rounding):
            raise NotConvertibleError(f"it disagrees with torch {problem}")
    except NotConvertibleError:
        raise
    except Exception as error:  # capturing runs the user's code
        raise NotConvertibleError(f"it does not convert: {gist(error)}") from error
    return conversion, engine


def _check_contract(eager: Eager) -> None:
    inputs, outputs = eager.info.inputs, eager.behaviour.outputs
    if not outputs:
        raise NotConvertibleError("its outputs vary in number")
    for spec in (*inputs, *outputs):
        if spec.dtype in _UNSUPPORTED:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it would not keep exact")
    for spec in inputs:
        if not spec.enforce_shape:
            raise NotConvertibleError(f"the shape of {spec.name} is not enforced")


def _check_hidden_differences(eager: Eager) -> None:
    """Ways in which OpenVINO may depart from torch that no sample would show."""
    # It narrows INT64 to 32 bits, and answers for an index out of range where torch refuses.
    exact = ("FP32", "UINT8") if eager.info.recipe else ("FP32",)
    for spec in eager.info.inputs:
        if spec.dtype not in exact:
            raise NotConvertibleError(f"{spec.name} is {spec.dtype}, which it handles differently")
    if calls := outside_calls(eager.model.module, eager.example()):
        raise NotConvertibleError(f"its Python code does more than compute (it calls {calls[0]})")


def _graph(eager: Eager) -> tuple[ov.Model, Tensors]:
    """With the inputs that it was captured on."""
    module, specs, batches = eager.model.module, eager.info.inputs, eager.behaviour.batches
    example, recipe = eager.example(), eager.info.recipe
    # A detector may find nothing in any sample, and a graph of that would never find anything.
    detects = eager.info.task == "detection"
    if isinstance(module, PaddedBoxes):
        raise NotConvertibleError("its Python code chooses among boxes")
    if not eager.model.reads_only_to_skip and reads_values(module, example, or_selects=detects):
        raise NotConvertibleError("its Python code reads tensor values")
    # torch.export narrows a free length to those like the example's. A trace would freeze a read.
    has_lengths = any(-1 in spec.shape[batches:] for spec in specs)
    trace = has_lengths and not eager.model.reads_only_to_skip
    if batches and recipe and recipe.varies:  # such photos go one at a time
        rows = eager.model.fixed_rows or 1
        shapes = [(rows, *spec.shape[1:]) for spec in specs]
        return capture(module, example, shapes, trace=trace), example
    if eager.model.fixed_rows or (batches and has_large_rows(specs)):
        fixed = [array.shape for array in example.values()]
        graph = capture(module, example, fixed, trace=False)
        if eager.model.fixed_rows or not gains_from_batches(graph):
            return graph, example
    example = eager.behaviour.trials[-1].inputs  # several rows: torch.export takes 1 for fixed
    return capture(module, example, [spec.shape for spec in specs], trace=trace), example


def _other_sizes(recipe: Recipe) -> Iterator[tuple[int, ...]]:
    yield from _OBLONG_SIZES
    if recipe.varies:  # sides that no stride divides, and then a photo's real ones
        yield place((237, 301), 1, recipe.updated({"size": (237, 301)})).tensor[::-1]
        yield place((640, 427), 1, recipe).tensor[::-1]


def _parity_trials(eager: Eager, conversion: Conversion) -> Iterator[Trial]:
    yield from eager.behaviour.trials
    if conversion.batches and not conversion.fixed_rows and (eager.model.max_rows or 8) >= 8:
        yield attempt(eager.engine(), among_others(eager.behaviour.trials[0].inputs, 8))
    # Code that resizes its input chooses by the photo's shape, and a graph may freeze that choice.
    if eager.info.recipe and -1 in (spec := eager.info.inputs[0]).shape[-3:]:
        for size in _other_sizes(eager.info.recipe):
            first, *others = conversion.sample_shapes
            sides = eager.info.recipe.shape_at(*size)
            free = zip(spec.shape[-3:], sides, first[-3:], strict=True)
            shape = (*first[:-3], *(side if own == -1 else old for own, side, old in free))
            with suppress(StartupError):  # torch refuses this size
                yield attempt(eager.engine(), sample(eager.info.inputs, (shape, *others)))
