"""What converting a module and reading an ONNX file share. Nothing here imports torch."""

import math
from collections.abc import Iterable

import openvino as ov

from pixrelay.model.contract import TensorSpec
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.probing import ROUNDING, Trial, difference

_LARGE_ROW = 3 * 96 * 96  # elements: enough work in one row to keep a core's vector units full
_CACHED_WEIGHTS = 4_000_000  # elements that a processor's last cache holds from row to row


def has_large_rows(specs: tuple[TensorSpec, ...]) -> bool:
    rows = [spec.shape[1:] for spec in specs]
    return all(-1 not in row for row in rows) and sum(map(math.prod, rows)) >= _LARGE_ROW


def gains_from_batches(graph: ov.Model) -> bool:
    """A batch shares the cost of fetching the weights that are used once for each row.

    Otherwise large rows are as fast one by one, in less memory, and never meet a new shape.
    """
    weights = (
        node.input(1).get_partial_shape()
        for node in graph.get_ops()
        if node.get_type_name() == "MatMul" and node.get_output_partial_shape(0).rank == 2
    )
    return sum(math.prod(each.to_shape()) for each in weights if each.is_static) >= _CACHED_WEIGHTS


def disagreement(engine: Engine, trials: Iterable[Trial], rounding: float = ROUNDING) -> str | None:
    for trial in trials:
        if problem := difference(engine.run(trial.inputs, alone=False), trial.outputs, rounding):
            return f"on {[list(array.shape) for array in trial.inputs.values()]}: {problem}"
    return None
