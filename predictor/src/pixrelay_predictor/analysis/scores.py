"""Finds out which outputs hold probabilities already, and which hold a single logit."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay.settings import Scores
from pixrelay.tasks.classification import adds_up_to_1, lies_between_0_and_1
from pixrelay.tensors import FLOATS, Array, Tensors, datatype_of
from pixrelay_predictor.analysis.probing import Trial, attempt
from pixrelay_predictor.engines import Engine

_SQUASHES = {"Softmax", "Sigmoid", "Exp", "HardSigmoid", "HSigmoid"}
_FACTORS = (0, -1, 1000, -1000)  # scaling the input pushes small logits outside 0 to 1
_CONFIDENT_LOGIT = 4  # a classifier is seldom this sure that its class is in every image


Finding = tuple[Scores | None, str]  # the kind of scores, or None if ambiguous, and the reason


def with_observed_scores(
    facts: Facts,
    engine: Engine,
    trial: Trial,
    squashed: Collection[str],
    plain: Collection[str] = (),
) -> Facts:
    """Adds what kind of scores each output holds, judging by the graph and by further runs.

    `squashed` names the outputs of a softmax or a sigmoid, and `plain` those that come straight
    from a layer. Values from 0 to 1 prove nothing alone: a network that normalises its features has
    small logits for any input.
    """

    @cache
    def outputs_at(factor: int) -> Tensors:
        with suppress(StartupError):  # the model may check its input's range
            return attempt(engine, _scaled(trial.inputs, factor)).outputs
        return {}

    def finding(name: str, output: Array) -> Finding | None:
        def runs() -> Iterator[Array]:
            yield output
            for factor in _FACTORS:
                other = outputs_at(factor).get(name)
                if other is not None and other.size and not np.isnan(other).any():
                    yield other

        if datatype_of(output) not in FLOATS:
            return _of_other_types(output)
        if (output >= 0).all() and name in squashed:
            return "none", "the model ends in a softmax or a sigmoid"
        # A detector's layout says how to read it, and its runs are slow.
        return None if facts.box_layout else _of_values(output, runs, is_plain=name in plain)

    found = {name: finding(name, output) for name, output in trial.outputs.items() if output.size}
    return facts.observing(scores={name: each for name, each in found.items() if each})


def _of_other_types(output: Array) -> Finding | None:
    if output.ndim < 2 or output.dtype == object:  # such as a class's index, which is served as is
        return None
    if output.dtype == bool:
        return "none", "it says yes or no to each class"
    return None, "it gives integers, which may be quantised scores"


def _of_values(
    output: Array, runs: Callable[[], Iterator[Array]], *, is_plain: bool
) -> Finding | None:
    is_map = output.ndim == 4 and 1 not in output.shape[2:]
    if all(adds_up_to_1(_first_row(run)) for run in runs()) and _vary(runs()):
        return "none", "its outputs always add up to 1"
    if output.shape[1] == 1 if is_map else _first_row(output).size == 1:
        if not is_plain and all(run.min() >= 0 for run in runs()):
            return None, "its values are never negative, and don't come straight from a layer"
        if not is_map and all(run.min() > _CONFIDENT_LOGIT for run in islice(runs(), 3)):
            return None, "its one value is large for any input, as a quantity would be"
        return "sigmoid", "it gives one logit" + " a pixel" * is_map
    # In a map of several classes, the highest value wins whatever it is.
    if not (is_plain or is_map) and all(map(lies_between_0_and_1, runs())):
        return None, "its values stay between 0 and 1, and don't come straight from a layer"
    return None


def _vary(runs: Iterator[Array]) -> bool:
    return len({_first_row(run).tobytes() for run in runs}) > 1


def _first_row(output: Array) -> Array:
    """A model that ends in `squeeze()` gives a lone image's classes without a batch dimension."""
    return (output[0] if output.ndim > 1 else output).ravel()


def _scaled(inputs: Tensors, factor: int) -> Tensors:
    return {
        name: (array * factor).astype(array.dtype) if datatype_of(array) in FLOATS else array
        for name, array in inputs.items()
    }


def is_squashed_in(graph: ov.Model, output: int) -> bool:
    """Whether this output is computed only from the results of a softmax or a sigmoid."""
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
