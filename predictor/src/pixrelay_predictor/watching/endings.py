"""Finds the outputs that a softmax or a sigmoid has already made."""

from collections.abc import Sequence
from typing import Any

import torch

from pixrelay_predictor.watching.operations import Marks, Operation, watch

_SQUASHES = {"softmax", "safe_softmax", "sigmoid", "exp"}
_LOGARITHMS = {"log", "log1p", "log2", "log10", "logit"}  # these make logits again


def squashed_outputs(module: torch.nn.Module, inputs: Sequence[Any]) -> set[str]:
    """Those with nothing but such results in them. A gate or attention mixes in other values."""
    marks = Marks()

    def notice(operation: Operation) -> None:
        name = operation.name.strip("_")
        reals = [t for t in operation.inputs if t.is_floating_point() or t.is_quantized]
        marked = [t in marks for t in reals if t.ndim or t in marks]
        passes_on = bool(marked) and all(marked) and name not in _LOGARITHMS
        marks.set(operation.outputs, passes_on or name in _SQUASHES)

    outputs = watch(module, inputs, notice)
    return {name for name, t in outputs.items() if isinstance(t, torch.Tensor) and t in marks}
