"""Decides what makes scores of a model's first output, where nobody has said."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.tasks.classification import adds_up_to_1
from pixrelay.tensors import FLOATS, Array, Tensors, datatype_of
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.outputs import own_names
from pixrelay_predictor.probing import Trial, attempt

_SQUASHES = {"Softmax", "Sigmoid", "Exp"}
_FACTORS = (0, -1, 1000, -1000)  # logits that happen to lie near 0 leave that range


def with_scores(
    info: ModelInfo, engine: Engine, trial: Trial, is_squashed: Callable[[str], bool]
) -> ModelInfo:
    """`trial` has the model's own outputs. `is_squashed`: a softmax or a sigmoid makes this one.

    Values from 0 to 1 prove nothing alone: a network that normalises its features has small logits
    for any input.
    """
    if info.scores:
        return info
    name = next(iter(own_names(info, list(trial.outputs)).values()))
    output = trial.outputs[name]
    if info.task == "segmentation" and output.shape[1:2] == (1,):  # of one class
        if is_squashed(name):
            return info.decided("the model ends in a sigmoid", scores="none")
        return info.decided("it gives one logit a pixel", scores="sigmoid")
    is_row = output.ndim > 1 and output.size == np.prod(output.shape[:2])
    may_classify = info.task == "classification" or (is_row and info.recipe and info.task == "raw")
    if not (may_classify and output.size and datatype_of(output) in FLOATS):
        return info.decided("the default", scores="softmax")
    if (output >= 0).all():
        if is_squashed(name):
            return info.decided("the model ends in a softmax or a sigmoid", scores="none")
        rows = [_first_row(output), *_other_rows(engine, trial.inputs)]
        if len({row.tobytes() for row in rows}) > 1 and all(map(adds_up_to_1, rows)):
            return info.decided("its outputs always add up to 1", scores="none")
    if _first_row(output).size == 1:
        return info.decided("it gives one logit", scores="sigmoid")
    return info.decided("the default", scores="softmax")


def _first_row(output: Array) -> Array:
    """A model that ends in `squeeze()` gives a lone image's classes without a batch dimension."""
    return (output[0] if output.ndim > 1 else output).ravel()


def _other_rows(engine: Engine, inputs: Tensors) -> Iterator[Array]:
    for factor in _FACTORS:
        scaled = {
            name: (array * factor).astype(array.dtype) if datatype_of(array) in FLOATS else array
            for name, array in inputs.items()
        }
        with suppress(StartupError):  # the model may check its input's range
            row = _first_row(next(iter(attempt(engine, scaled).outputs.values())))
            if not np.isnan(row).any():
                yield row


def is_squashed_in(graph: ov.Model, output: int) -> bool:
    """As `watching.endings` finds it in torch: nothing but such results make this output."""
    nodes: list[Any] = [graph.get_results()[output]]
    seen = set()
    for node in nodes:
        if node.get_type_name() in _SQUASHES or node.get_name() in seen:
            continue
        seen.add(node.get_name())
        values = [value.get_node() for value in node.input_values() if _is_data(value)]
        if not values or node.get_type_name() == "Log":
            return False
        nodes += values
    return True


def _is_data(value: Any) -> bool:
    shape = value.get_partial_shape()
    is_number = shape.is_static and np.prod(list(shape.to_shape())) == 1
    is_constant = value.get_node().get_type_name() == "Constant"
    return bool(value.get_element_type().is_real() and not (is_number and is_constant))
