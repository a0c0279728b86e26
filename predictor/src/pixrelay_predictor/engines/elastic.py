"""Switches between a model's lean and full engines while it serves.

`loading/model_memory.py` explains the two engines, and decides when to switch.
"""

from collections.abc import Callable
from time import monotonic

from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter

_BUSY_SECONDS = 1.0  # of total run time, after which a full engine is worth compiling
_LEAST_RUN = 0.001  # seconds that a run counts for at least, as overhead dominates a tiny model


class Elastic(Adapter):
    def __init__(
        self,
        engine: Engine,
        *,
        is_lean: bool,
        when_busy: Callable[["Elastic"], None],
        when_closed: Callable[["Elastic"], None],
    ) -> None:
        """A lane calls `when_busy` each time that the lean engine has run for `_BUSY_SECONDS`."""
        super().__init__(engine)
        self.is_lean = is_lean
        self.last_used = monotonic()
        self._worked = 0.0
        self._when_busy, self._when_closed = when_busy, when_closed

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        self.last_used = started = monotonic()
        outputs = self.engine.run(inputs, alone=alone)
        if self.is_lean:
            self._worked += max(monotonic() - started, _LEAST_RUN)
            if self._worked > _BUSY_SECONDS:
                self._worked = 0
                self._when_busy(self)
        return outputs

    def switch_to(self, engine: Engine, *, is_lean: bool) -> None:
        """In-flight batches finish on the old engine, which is freed after the last of them."""
        self.engine, self.lanes, self.is_lean = engine, engine.lanes, is_lean

    def close(self) -> None:
        self._when_closed(self)
        super().close()
