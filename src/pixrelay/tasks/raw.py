"""Each image's answer is its row of the outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pixrelay.imaging.geometry import Placement
from pixrelay.protocol import v1
from pixrelay.tasks.task import Task
from pixrelay.tensors import Array, Tensors


class Raw(Task):
    measure = "mean cosine similarity"

    def answers(self, outputs: Tensors, placements: Sequence[Placement]) -> Any:
        return v1.rows_of(outputs)

    @staticmethod
    def agreement(first: Tensors, second: Tensors) -> float:
        """Of the output that agrees least."""
        return float(np.min([_cosine(array, second[name]) for name, array in first.items()]))


def _cosine(a: Array, b: Array) -> float:
    if a.shape != b.shape:
        return 0.0
    if a.dtype.kind != "f":  # indices and masks are right or wrong
        return float(np.mean(a == b))
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / lengths) if lengths else float(np.array_equal(a, b))


TASK = Raw
