"""Decides whether a graph runs row by row or in batches.

That depends on the processor too: the faster it multiplies, the more time goes to fetching weights,
which a batch shares. So a graph that starts row by row is also timed in batches. `optimize` does
that for its folder and records the result. Any other model is timed after start-up.
"""

import logging
import math
import time
from dataclasses import replace

import numpy as np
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

_MOST_ROWS = 4  # more gain nothing, and each shape takes memory in every lane
_LEAST_GAIN = 1.02
_ROUNDS = 7
_QUICKEST_ROW_SECONDS = 0.002  # a quicker graph gains more by running in its caller's thread
# These bound what the trial costs, in memory and in time.
_MOST_WEIGHT_BYTES = 64 << 20
_SLOWEST_ROW_SECONDS = 0.05
_LARGE_ROW = 3 * 96 * 96  # elements: enough work in one row to keep a core's vector units full
_CACHED_WEIGHTS = 4_000_000  # elements that stay in the last-level cache between rows


def has_large_rows(specs: tuple[TensorSpec, ...]) -> bool:
    rows = [spec.shape[1:] for spec in specs]
    return all(-1 not in row for row in rows) and sum(map(math.prod, rows)) >= _LARGE_ROW


def gains_from_batches(graph: ov.Model) -> bool:
    """Whether the graph has large dense layers, whose weights a batch would fetch only once.

    Otherwise large rows are just as fast one by one, which takes less memory and only one shape.
    """
    weights = (
        node.input(1).get_partial_shape()
        for node in graph.get_ops()
        if node.get_type_name() == "MatMul" and node.get_output_partial_shape(0).rank == 2
    )
    return sum(math.prod(each.to_shape()) for each in weights if each.is_static) >= _CACHED_WEIGHTS


class InBatches(Adapter):
    """Splits its input into batches of at most `rows`, so that only checked shapes are run."""

    def __init__(self, engine: Engine, rows: int) -> None:
        super().__init__(engine)
        self._rows = rows

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        starts = range(0, row_count(inputs) or 1, self._rows)
        parts = (rows_between(inputs, start, start + self._rows) for start in starts)
        return joined([self.engine.run(part, alone=alone) for part in parts])


class RowsOrBatches(FixedRows):
    """Row by row, until it gets an engine for batches. A lone request always goes row by row."""

    def __init__(self, engine: OpenVinoEngine) -> None:
        super().__init__(engine, rows=1)
        self.for_one_row = engine
        self._in_batches: Engine | None = None

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        if self._in_batches and not alone:
            return self._in_batches.run(inputs, alone=False)
        return super().run(inputs, alone=alone)

    def add(self, batches: Engine) -> None:
        self._in_batches = batches
        self.for_one_row.serve_only_lone_requests()


def timed_batches(
    name: str, conversion: Conversion, precision: str, engine: OpenVinoEngine, row: Tensors
) -> Engine | None:
    """An engine for batches, if that is quicker than `engine`, which is serving meanwhile."""
    if _is_large(conversion) or not engine.runs_within(_SLOWEST_ROW_SECONDS, row):
        return None
    row_by_row = FixedRows(engine, rows=1)
    batches = checked_batches(conversion, precision, row_by_row, row)
    if not batches or (gain := speed_up(batches, row_by_row, _batches(row))) < _LEAST_GAIN:
        return None
    log.info("%s runs in batches, %.2fx as fast here", name, gain)
    return batches


def best_rows(conversion: Conversion, row: Tensors) -> int:
    """The best batch size for a one-row graph. It measures CPU time, so nothing else may run."""
    if _is_large(conversion) or conversion.facts.observed.max_rows == 1:
        return 1
    precision = conversion.tuning.precision
    row_by_row = FixedRows(conversion.engine(precision), rows=1)
    if (
        not _QUICKEST_ROW_SECONDS
        < min(_cpu_seconds(row_by_row, row) for _ in range(3))
        < _SLOWEST_ROW_SECONDS
    ):
        return 1
    if not (batches := checked_batches(conversion, precision, row_by_row, row)):
        return 1
    rounds = [
        [[_cpu_seconds(each, batch) for each in (row_by_row, batches)] for batch in _batches(row)]
        for _ in range(_ROUNDS)
    ]
    one_by_one, together = np.min(rounds, 0).sum(0)
    return _MOST_ROWS if one_by_one >= _LEAST_GAIN * together else 1


def _cpu_seconds(engine: Engine, inputs: Tensors) -> float:
    started = time.process_time()
    engine.run(inputs, alone=False)
    return time.process_time() - started


def _is_large(conversion: Conversion) -> bool:
    constants = (op for op in conversion.graph.get_ops() if op.get_type_name() == "Constant")
    return bool(sum(op.get_byte_size() for op in constants) > _MOST_WEIGHT_BYTES)


def in_batches(conversion: Conversion, precision: str, most: int = _MOST_ROWS) -> Engine:
    graph, rows = conversion.graph.clone(), ov.Dimension(1, most)
    graph.reshape({port: [rows, *[*port.get_partial_shape()][1:]] for port in graph.inputs})
    return InBatches(replace(conversion, graph=graph).engine(precision), most)


def checked_batches(
    conversion: Conversion, precision: str, row_by_row: Engine, row: Tensors
) -> Engine | None:
    """None if the graph has its one row built in, and fails on more or gives other answers."""
    rounding = COARSE_ROUNDING if conversion.quantization or precision != "FP32" else ROUNDING
    try:
        engine = in_batches(conversion, precision)
        for batch in _batches(row):
            got = engine.run(batch, alone=False)
            if difference(got, row_by_row.run(batch, alone=False), rounding):
                return None
            # The loose tolerance could hide a leak between rows. Runs of one shape round alike, so
            # check strictly that the first row doesn't depend on the others.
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
