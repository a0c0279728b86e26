"""Finds out which outputs hold probabilities already, and which hold a single logit."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay.settings import Scores
from pixrelay.tasks.classification import adds_up_to_1
from pixrelay.tensors import FLOATS, Array, Tensors, datatype_of
from pixrelay_predictor.analysis.probing import Trial, attempt
from pixrelay_predictor.engines import Engine

_SQUASHES = {"Softmax", "Sigmoid", "Exp"}
_FACTORS = (0, -1, 1000, -1000)  # logits that happen to lie near 0 leave that range


def with_observed_scores(
    facts: Facts, engine: Engine, trial: Trial, squashed: Collection[str]
) -> Facts:
    """`squashed` names the outputs that a softmax or a sigmoid makes.

    Values from 0 to 1 prove nothing alone: a network that normalises its features has small logits
    for any input.
    """
    scores: dict[str, tuple[Scores, str]] = {}
    for name, output in trial.outputs.items():
        if datatype_of(output) not in FLOATS or not output.size:
            continue
        if (output >= 0).all() and name in squashed:
            scores[name] = "none", "the model ends in a softmax or a sigmoid"
        elif adds_up_to_1(row := _first_row(output)) and _always_adds_up(engine, trial, name):
            scores[name] = "none", "its outputs always add up to 1"
        elif row.size == 1:
            scores[name] = "sigmoid", "it gives one logit"
        elif output.ndim == 4 and output.shape[1] == 1 and 1 not in output.shape[2:]:
            scores[name] = "sigmoid", "it gives one logit a pixel"
    return facts.observing(scores=scores)


def _always_adds_up(engine: Engine, trial: Trial, name: str) -> bool:
    rows = [_first_row(trial.outputs[name]), *_other_rows(engine, trial.inputs, name)]
    return len({row.tobytes() for row in rows}) > 1 and all(map(adds_up_to_1, rows))


def _first_row(output: Array) -> Array:
    """A model that ends in `squeeze()` gives a lone image's classes without a batch dimension."""
    return (output[0] if output.ndim > 1 else output).ravel()


def _other_rows(engine: Engine, inputs: Tensors, output: str) -> Iterator[Array]:
    for factor in _FACTORS:
        scaled = {
            name: (array * factor).astype(array.dtype) if datatype_of(array) in FLOATS else array
            for name, array in inputs.items()
        }
        with suppress(StartupError):  # the model may check its input's range
            row = _first_row(attempt(engine, scaled).outputs[output])
            if not np.isnan(row).any():
                yield row


def is_squashed_in(graph: ov.Model, output: int) -> bool:
    """Whether nothing but the results of a softmax or a sigmoid make this output."""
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
