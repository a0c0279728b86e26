"""Whether two builds give the same answers, with no labels. A task may have its own measure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from pixrelay.evaluation.figures import Count, Figure, share
from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Array

LIKELY = 0.5  # a score above this counts as a finding

Entry = dict[str, Any]


class Agreement:
    measure: ClassVar[str]
    options: Mapping[str, Any] = {}  # for each request

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._counts: list[Count] = []

    def add(self, first: Any, second: Any) -> None:
        """The two answers for one photo."""
        raise NotImplementedError

    def figure(self) -> Figure:
        return share(self.measure, self._counts)


class Numbers(Agreement):
    """For outputs of unknown meaning: compares the error with the variance between photos."""

    measure = "share of the variance between photos that is kept"

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self._errors: list[dict[str, float]] = []
        self._variances: dict[str, list[float]] = defaultdict(list)
        self._previous: dict[str, Array] = {}

    def add(self, first: Any, second: Any) -> None:
        one, other = dict(_arrays(first)), dict(_arrays(second))
        errors = dict.fromkeys(one.keys() ^ other.keys(), math.inf)
        for name in one.keys() & other.keys():
            errors[name] = _squared_distance(one[name], other[name])
            if name in self._previous:
                self._variances[name].append(_variance(one[name], self._previous[name]))
        self._errors.append(errors)
        self._previous = one

    def figure(self) -> Figure:
        variances = {name: float(np.mean(each)) for name, each in self._variances.items()}

        def kept(name: str, error: float) -> float:
            variance = variances.get(name, 0)
            return 1 - error / variance if error < variance else float(error == 0)

        least = (min(map(kept, errors, errors.values()), default=1) for errors in self._errors)
        return share(self.measure, [(each, 1) for each in least])


def class_of(entry: Entry) -> object:
    """Identifies a class by its label, since two versions may number their classes differently."""
    return entry["label"] or entry["index"]


def _arrays(answer: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    """The arrays and scalars in a JSON value, each with its path."""
    if isinstance(answer, dict):
        for key, value in answer.items():
            yield from _arrays(value, f"{name}/{key}")
    elif isinstance(answer, list) and not _is_tensor(answer):
        yield from _arrays(dict(enumerate(answer)), name)
    else:
        yield name, np.asarray(answer)


def _is_tensor(values: list[Any]) -> bool:
    try:
        return np.asarray(values).dtype.kind in "biuf"
    except ValueError:  # its rows differ in length
        return False


def _squared_distance(one: Array, other: Array) -> float:
    """Values other than floats, such as indexes and strings, count 1 for each mismatch."""
    if one.shape != other.shape:
        return math.inf
    if one.dtype.kind == other.dtype.kind == "f":
        return float(np.sum(np.square(one - other, dtype=np.float64)))
    return float(np.sum(one != other))


def _variance(one: Array, previous: Array) -> float:
    """Estimates the variance from two photos, or from one if their outputs differ in shape."""
    if one.shape == previous.shape:
        return _squared_distance(one, previous) / 2
    return float(one.var() * one.size) if one.dtype.kind == "f" and one.size else one.size
