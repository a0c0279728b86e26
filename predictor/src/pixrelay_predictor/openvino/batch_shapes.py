"""Decides whether a graph runs row by row or in batches.

That also depends on the processor: the faster it multiplies, the more it waits for the weights.
So a graph that starts row by row is then timed in batches.
"""

import logging
import math
from dataclasses import replace

import openvino as ov

from pixrelay.model.contract import TensorSpec
from pixrelay.tensors import Tensors, joined, row_count, rows_between
from pixrelay_predictor.analysis.probing import ROUNDING, among_others, difference
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter, FixedRows
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, gist
from pixrelay_predictor.engines.timing import speed_up
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.proof import COARSE_ROUNDING

log = logging.getLogger(__name__)

_MOST_ROWS = 3  # more gain little, and each shape takes memory in every lane
_LEAST_GAIN = 1.02
# These bound what the trial costs, in memory and in time.
_MOST_WEIGHT_BYTES = 64 << 20
_SLOWEST_ROW_SECONDS = 0.05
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


class InBatches(Adapter):
    """Meets no shape but those that it was checked on."""

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        starts = range(0, row_count(inputs) or 1, _MOST_ROWS)
        parts = (rows_between(inputs, start, start + _MOST_ROWS) for start in starts)
        return joined([self.engine.run(part, alone=alone) for part in parts])


class TimedRows(FixedRows):
    """Row by row, until `choose` finds batches quicker. A lone request always goes row by row."""

    def __init__(self, engine: OpenVinoEngine) -> None:
        super().__init__(engine, rows=1)
        self._for_one_row = engine
        self._in_batches: Engine | None = None

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        if self._in_batches and not alone:
            return self._in_batches.run(inputs, alone=False)
        return super().run(inputs, alone=alone)

    def choose(self, name: str, conversion: Conversion, precision: str, row: Tensors) -> None:
        ops = conversion.graph.get_ops()
        size = sum(op.get_byte_size() for op in ops if op.get_type_name() == "Constant")
        if size > _MOST_WEIGHT_BYTES or not self._for_one_row.runs_within(
            _SLOWEST_ROW_SECONDS, row
        ):
            return
        if in_batches := checked_batches(conversion, precision, self, row):
            gain = speed_up(in_batches, self, _batches(row))
            if gain >= _LEAST_GAIN:
                log.info("%s runs in batches, %.2fx as fast here", name, gain)
                self._in_batches = in_batches
                self._for_one_row.serve_only_lone_requests()


def checked_batches(
    conversion: Conversion, precision: str, row_by_row: Engine, row: Tensors
) -> Engine | None:
    """None if the graph has its one row built in, and fails on more or gives other answers."""
    graph, rows = conversion.graph.clone(), ov.Dimension(1, _MOST_ROWS)
    rounding = COARSE_ROUNDING if conversion.quantization or precision != "FP32" else ROUNDING
    try:
        graph.reshape({port: [rows, *[*port.get_partial_shape()][1:]] for port in graph.inputs})
        engine = InBatches(replace(conversion, graph=graph).engine(precision))
        for batch in _batches(row):
            got = engine.run(batch, alone=False)
            if difference(got, row_by_row.run(batch, alone=False), rounding):
                return None
            # Coarse rounding could hide a leak between rows, but with one shape it is the same.
            alike = {name: array[:1].repeat(len(array), 0) for name, array in batch.items()}
            among_alike = engine.run(alike, alone=False)
            if difference(rows_between(got, 0, 1), rows_between(among_alike, 0, 1)):
                return None
    except RuntimeError as error:
        log.debug("the graph takes one row only: %s", gist(error))
        return None
    return engine


def _batches(row: Tensors) -> list[Tensors]:
    return [row, *(among_others(row, rows) for rows in range(2, _MOST_ROWS + 1))]
