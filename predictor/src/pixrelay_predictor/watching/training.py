"""Finds layers that still act as in training. In a saved program, `eval()` can't reach them."""

from collections.abc import Sequence
from typing import Any

import torch

from pixrelay_predictor.watching.operations import Operation, watch


def layers_in_training(module: torch.nn.Module, inputs: Sequence[Any]) -> list[str]:
    kinds: list[str | None] = []
    watch(module, inputs, lambda operation: kinds.append(_kind(operation)))
    return sorted({kind for kind in kinds if kind})


def _kind(operation: Operation) -> str | None:
    name, argument = operation.name, operation.arguments.get
    # A layer that keeps no statistics uses the batch's in both modes.
    if "batch_norm" in name and argument("running_mean") is not None:
        return "batch norm" if argument("training") or "with_update" in name else None
    drops = "dropout" in name and argument("train") is not False and argument("p")
    if drops or argument("dropout_p") or name.startswith("bernoulli"):
        return "dropout"
    if name == "rand" and len(size := argument("size", ())) > 2 and set(size[1:]) == {1}:
        return "stochastic depth"  # as older code draws it: one number for each row
    return "RReLU" if "rrelu" in name and argument("training") else None
