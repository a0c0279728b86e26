"""Ways to run a model. Importing this package imports no framework."""

from typing import Protocol

from pixrelay.tensors import Tensors


class Engine(Protocol):
    @property
    def lanes(self) -> int:
        """How many batches may run at once. Each lane calls `run` from a thread of its own."""

    @property
    def instant(self) -> bool:
        """Whether one row is certain to take less time than handing it to a lane would."""

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        """Run one batch, and return arrays that no later call overwrites.

        The inputs may be read-only or unaligned. `alone` says that nothing else is running or
        waiting, so the batch may take every core.
        """
