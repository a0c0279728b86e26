"""Engines that wrap another, to fit it to the contract that callers see."""

import numpy as np

from pixrelay.tensors import Array, Tensors
from pixrelay_predictor.engines import Engine


class Adapter(Engine):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.lanes, self.lanes_take_turns = engine.lanes, engine.lanes_take_turns

    def is_instant(self) -> bool:
        return self.engine.is_instant()

    def close(self) -> None:
        self.engine.close()


class FixedRows(Adapter):
    """Runs any number of independent rows on a graph that takes exactly `rows`."""

    def __init__(self, engine: Engine, rows: int) -> None:
        super().__init__(engine)
        self.rows = rows

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        total = len(next(iter(inputs.values())))
        if total == self.rows:
            return self.engine.run(inputs, alone=alone)
        parts = [
            self.engine.run({k: self._chunk(v, start) for k, v in inputs.items()}, alone=alone)
            for start in range(0, max(total, 1), self.rows)
        ]
        return {name: np.concatenate([part[name] for part in parts])[:total] for name in parts[0]}

    def _chunk(self, array: Array, start: int) -> Array:
        chunk = array[start : start + self.rows]
        # resize repeats the rows, so that the padding is input that the model accepts.
        return chunk if len(chunk) == self.rows else np.resize(chunk, (self.rows, *array.shape[1:]))


class Renamed(Adapter):
    """Gives the outputs that a contract lists, under the contract's names."""

    def __init__(self, engine: Engine, names: dict[str, str]) -> None:
        super().__init__(engine)
        self.names = names  # the contract's name to the model's

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        outputs = self.engine.run(inputs, alone=alone)
        return {name: outputs[own] for name, own in self.names.items() if own in outputs}
