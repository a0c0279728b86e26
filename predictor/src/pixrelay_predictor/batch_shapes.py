"""Runs a graph that was made for one row on several at once, where timing shows that to pay.

That depends on the processor: the faster it multiplies, the more it waits for the weights.
"""

import logging
from dataclasses import replace

import openvino as ov

from pixrelay.tensors import Tensors, joined, row_count, rows_between
from pixrelay_predictor.conversion.folder import Conversion
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter, FixedRows
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, gist
from pixrelay_predictor.engines.timing import speed_up
from pixrelay_predictor.probing import ROUNDING, among_others, difference

log = logging.getLogger(__name__)

_MOST_ROWS = 3  # more gain little, and each shape takes memory in every lane
_LEAST_GAIN = 1.02
_COARSE_ROUNDING = 0.02  # in few bits, another order of sums tips values over to the next step
# These bound what the trial costs, in memory and in time.
_MOST_WEIGHT_BYTES = 64 << 20
_SLOWEST_ROW_SECONDS = 0.05


class InBatches(Adapter):
    """Meets no shape but those that it was checked on."""

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        starts = range(0, row_count(inputs) or 1, _MOST_ROWS)
        parts = (rows_between(inputs, start, start + _MOST_ROWS) for start in starts)
        return joined([self.engine.run(part, alone=alone) for part in parts])


class TimedRows(FixedRows):
    """Row by row, until `choose` finds batches quicker. A lone request always goes row by row."""

    def __init__(self, engine: OpenVinoEngine, conversion: Conversion, precision: str) -> None:
        super().__init__(engine, rows=1)
        self._for_one_row, self._conversion, self._precision = engine, conversion, precision
        self._in_batches: Engine | None = None

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        if self._in_batches and not alone:
            return self._in_batches.run(inputs, alone=False)
        return super().run(inputs, alone=alone)

    def choose(self) -> None:
        conversion, one_row = self._conversion, self._for_one_row
        constants = (op for op in conversion.graph.get_ops() if op.get_type_name() == "Constant")
        is_small = sum(op.get_byte_size() for op in constants) <= _MOST_WEIGHT_BYTES
        if not (is_small and one_row.runs_within(_SLOWEST_ROW_SECONDS, conversion.sample())):
            return
        if in_batches := checked_batches(conversion, self._precision, self):
            gain = speed_up(in_batches, self, _batches(conversion))
            if gain >= _LEAST_GAIN:
                log.info("%s runs in batches, %.2fx as fast here", conversion.stated.name, gain)
                self._in_batches = in_batches
                one_row.serve_only_lone_requests()


def checked_batches(conversion: Conversion, precision: str, row_by_row: Engine) -> Engine | None:
    """None if the graph has its one row built in, and fails on more or gives other answers."""
    graph, rows = conversion.graph.clone(), ov.Dimension(1, _MOST_ROWS)
    rounding = _COARSE_ROUNDING if conversion.quantization or precision != "FP32" else ROUNDING
    try:
        graph.reshape({port: [rows, *[*port.get_partial_shape()][1:]] for port in graph.inputs})
        engine = InBatches(replace(conversion, graph=graph).compile(precision))
        for batch in _batches(conversion):
            got = engine.run(batch, alone=False)
            if difference(got, row_by_row.run(batch, alone=False), rounding):
                return None
            # Coarse rounding could hide a leak between rows, but with one shape it is the same.
            alike = {name: array[:1].repeat(len(array), 0) for name, array in batch.items()}
            among_alike = engine.run(alike, alone=False)
            if difference(rows_between(got, 0, 1), rows_between(among_alike, 0, 1)):
                return None
    except RuntimeError as error:
        log.debug("%s takes one row only: %s", conversion.stated.name, gist(error))
        return None
    return engine


def _batches(conversion: Conversion) -> list[Tensors]:
    row = conversion.sample()
    return [row, *(among_others(row, rows) for rows in range(2, _MOST_ROWS + 1))]
