"""What a module's operations show, and its outputs don't."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pixrelay_predictor.analysis.torch_operations import Operation, TensorSet, watch

_SQUASHES = {"softmax", "safe_softmax", "sigmoid", "exp"}
_LOGARITHMS = {"log", "log1p", "log2", "log10", "logit"}  # these make logits again


class Inspection(NamedTuple):
    squashed_outputs: set[str]  # nothing but the results of a softmax or a sigmoid are in them
    layers_in_training: list[str]  # in a saved graph, `eval()` can't reach them
    calls_nms: bool


def inspect(module: torch.nn.Module, inputs: Sequence[Any]) -> Inspection:
    squashed, names, layers = TensorSet(), set(), set()

    def notice(operation: Operation) -> None:
        names.add(name := operation.name.strip("_"))
        layers.add(_training_layer(operation))
        reals = [t for t in operation.inputs if t.is_floating_point() or t.is_quantized]
        # A gate or attention mixes in other values.
        marked = [t in squashed for t in reals if t.ndim or t in squashed]
        passes_on = bool(marked) and all(marked) and name not in _LOGARITHMS
        squashed.set(operation.outputs, passes_on or name in _SQUASHES)

    outputs = watch(module, inputs, notice).items()
    found = {name for name, t in outputs if isinstance(t, torch.Tensor) and t in squashed}
    return Inspection(found, sorted(filter(None, layers)), "nms" in names)


def _training_layer(operation: Operation) -> str | None:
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
