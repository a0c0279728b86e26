"""Watches a module's operations, to learn what its outputs alone don't show."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pixrelay_predictor.analysis.torch_operations import LAYER, Operation, TensorSet, watch

_SQUASHES = {"softmax", "safe_softmax", "sigmoid", "hardsigmoid", "exp"}
_LOGARITHMS = {"log", "log1p", "log2", "log10", "logit"}  # these make logits again
# These move, scale or average logits, and leave them logits.
_KEEPS_LOGITS = re.compile(
    r"view|reshape|squeeze|permute|transpose|select|slice|split|unbind|expand|clone|copy|detach"
    r"|alias|dropout|quantize|pool|upsample|_norm|^(t|cat|stack|mean|sum|add|sub|mul|div)$"
)


class Inspection(NamedTuple):
    squashed_outputs: set[str]  # computed only from the results of a softmax or a sigmoid
    plain_outputs: set[str]  # they come from a layer, with no activation or limit after it
    layers_in_training: list[str]  # in a saved graph, `eval()` can't reach them
    calls_nms: bool


def inspect(module: torch.nn.Module, inputs: Sequence[Any]) -> Inspection:
    squashed, shaped, names, layers = TensorSet(), TensorSet(), set(), set()

    def notice(operation: Operation) -> None:
        names.add(name := operation.name.strip("_"))
        layers.add(_training_layer(operation))
        reals = [t for t in operation.inputs if t.is_floating_point() or t.is_quantized]
        # Every input must be squashed: a gate or attention multiplies one by other values.
        marked = [t in squashed for t in reals if t.ndim or t in squashed]
        passes_on = bool(marked) and all(marked) and name not in _LOGARITHMS
        if LAYER.search(name):  # a layer that reads probabilities may be their weighted mean
            is_shaped = any(marked)
        else:
            keeps = _KEEPS_LOGITS.search(name) and not any(t in shaped for t in operation.inputs)
            is_shaped = not (keeps or name in _LOGARITHMS)
        shaped.set(operation.outputs, is_shaped)
        squashed.set(operation.outputs, passes_on or name in _SQUASHES)

    outputs = watch(module, inputs, notice)
    tensors = {name: t for name, t in outputs.items() if isinstance(t, torch.Tensor)}
    return Inspection(
        {name for name, tensor in tensors.items() if tensor in squashed},
        {name for name, tensor in tensors.items() if tensor not in shaped},
        sorted(filter(None, layers)),
        "nms" in names,
    )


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
