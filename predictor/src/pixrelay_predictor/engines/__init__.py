"""Ways to run a model. Importing this package imports no framework."""

from abc import ABC, abstractmethod

from pixrelay.tensors import Tensors


class Engine(ABC):
    lanes: int  # how many batches may run at once; any thread may call `run`
    # True if the lanes share one GPU, so that splitting the queue between them gains nothing. Such
    # a model gets dedicated threads, because each thread keeps a CUDA stream and cuDNN plans.
    lanes_take_turns = False

    @abstractmethod
    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        """Runs one batch, and returns arrays that no later call overwrites.

        The inputs may be read-only or unaligned. `alone` says that nothing else is running or
        waiting, so the batch may take every core.
        """

    def is_instant(self) -> bool:
        """Whether one row is certain to take less time than handing it to a lane would."""
        return False

    def close(self) -> None:  # noqa: B027
        """Ends any thread that would keep the model in memory."""
