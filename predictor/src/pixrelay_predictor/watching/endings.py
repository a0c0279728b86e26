"""Finds the outputs that a softmax or a sigmoid has already made."""

from collections.abc import Sequence
from typing import Any

import torch

from pixrelay_predictor.watching.operations import Marks, Operation, watch

_SQUASHES = {"softmax", "safe_softmax", "sigmoid", "exp"}


def squashed_outputs(module: torch.nn.Module, inputs: Sequence[Any]) -> set[str]:
    """Those with nothing but such results in them. A gate or attention mixes in other values."""
    marks = Marks()

    def notice(operation: Operation) -> None:
        values = [t for t in operation.inputs if t.is_floating_point() and (t.ndim or t in marks)]
        passes_on = bool(values) and all(value in marks for value in values)
        marks.set(operation.outputs, passes_on or operation.name.strip("_") in _SQUASHES)

    outputs = watch(module, inputs, notice)
    return {name for name, t in outputs.items() if isinstance(t, torch.Tensor) and t in marks}
