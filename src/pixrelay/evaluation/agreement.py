"""Whether two builds give the same answers, in each task's own terms. It needs no labels.

Classes go by their labels, as two versions may number them differently.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pybase64
from PIL import Image

from pixrelay.evaluation.figures import Count, Figure, share
from pixrelay.model.info import ModelInfo
from pixrelay.tasks.detection import EDGES, overlaps
from pixrelay.tensors import Array

_LIKELY = 0.5
_NEAR_SCORES = 0.1  # a box with 0.53 in one build and 0.48 in the other was found by both
_SPECK = 0.001  # of a photo: a class with less comes and goes with any rounding
_SAME_PLACE = 0.5  # of intersection over union
_VECTORS_AT_ONCE = 256

Entry = dict[str, Any]


class Agreement:
    measure: ClassVar[str]
    options: ClassVar[dict[str, Any]] = {}  # for each request

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._counts: list[Count] = []

    def add(self, first: Any, second: Any) -> None:
        """The two answers for one photo."""
        raise NotImplementedError

    def figure(self) -> Figure:
        return share(self.measure, self._counts)


class _Classes(Agreement):
    measure = "share with the same top class"

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        self._counts.append((self._verdict(first) == self._verdict(second), 1))

    def _verdict(self, classes: list[Entry]) -> object:
        """A sigmoid says yes or no to each class, and a lone class is always the top one."""
        says_yes_or_no = self._info.scores == "sigmoid" or len(classes) == 1
        likely = {_name(each) for each in classes if says_yes_or_no and each["score"] > _LIKELY}
        return _name(classes[0]), likely


class _Boxes(Agreement):
    measure = "share of boxes that both find"
    options: ClassVar[dict[str, Any]] = {"threshold": _LIKELY - _NEAR_SCORES}

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        unmatched, both, either = [*second], 0, 0
        for entry in first:
            if match := _best_match(entry, unmatched):
                unmatched.remove(match)
            low, high = sorted((entry["score"], match["score"] if match else 0))
            if high > _LIKELY:
                both, either = both + (low > min(_LIKELY, high - _NEAR_SCORES)), either + 1
        self._counts.append((both, either + sum(each["score"] > _LIKELY for each in unmatched)))


class _Masks(Agreement):
    measure = "mean overlap of the masks, without each photo's largest class"

    def add(self, first: Entry, second: Entry) -> None:
        numbers: dict[object, int] = {}  # the first's largest class gets 0
        one, other = _pixels(first, numbers), _pixels(second, numbers)
        in_one, in_other, in_both = (
            np.bincount(pixels.ravel(), minlength=len(numbers))[1:]
            for pixels in (one, other, one[one == other])
        )
        # Each class counts alike, or the large ones would hide the loss of a small object.
        counted = np.maximum(in_one, in_other) >= _SPECK * one.size
        overlap = in_both[counted] / (in_one + in_other - in_both)[counted]
        self._counts.append((float(overlap.sum()), len(overlap)))


class _Neighbours(Agreement):
    measure = "share with the same nearest neighbour"

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self._vectors: dict[int, tuple[Array, Array]] = {}

    def add(self, first: Any, second: Any) -> None:
        # Any two models agree that a photo's copy is its neighbour, so it counts once.
        pair = np.asarray(first, np.float32), np.asarray(second, np.float32)
        self._vectors[hash(pair[0].tobytes())] = pair

    def figure(self) -> Figure:
        if len(self._vectors) < 3:  # two photos have only each other
            return share(self.measure, [])
        sides = zip(*self._vectors.values(), strict=True)
        one, other = (_nearest(np.stack(side)) for side in sides)
        return share(self.measure, [(same, 1) for same in (one == other).tolist()])


class _Numbers(Agreement):
    """For outputs of unknown meaning: their error, beside how much they vary between photos."""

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


_BY_TASK: dict[str, type[Agreement]] = {
    "classification": _Classes,
    "detection": _Boxes,
    "segmentation": _Masks,
    "embedding": _Neighbours,
}


def agreement_for(info: ModelInfo) -> Agreement:
    is_one_number = bool(info.outputs) and math.prod(info.outputs[0].shape[1:]) == 1
    if info.task == "classification" and info.scores == "none" and is_one_number:
        return _Numbers(info)  # it may be an age or a price
    return _BY_TASK.get(info.task, _Numbers)(info)


def _name(entry: Entry) -> object:
    return entry["label"] or entry["index"]


def _best_match(entry: Entry, others: list[Entry]) -> Entry | None:
    if not (alike := [other for other in others if _name(other) == _name(entry)]):
        return None
    boxes = np.array([[each["box"][edge] for edge in EDGES] for each in (entry, *alike)])
    shared = overlaps(boxes[0], boxes[1:])
    return alike[int(shared.argmax())] if shared.max() >= _SAME_PLACE else None


def _pixels(answer: Entry, numbers: dict[object, int]) -> Array:
    """Its mask, with the classes numbered as they are first met."""
    renumbered = np.zeros(1 << 16, np.uint16)
    for entry in answer["classes"]:
        renumbered[entry["index"]] = numbers.setdefault(_name(entry), len(numbers))
    return renumbered.take(np.asarray(Image.open(io.BytesIO(pybase64.b64decode(answer["mask"])))))


def _nearest(vectors: Array) -> Array:
    """For each vector, the number of the likest other one. They have a length of 1."""
    found = []
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        cosines = vectors[start : start + _VECTORS_AT_ONCE] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        found.append(cosines.argmax(1))
    return np.concatenate(found)


def _arrays(answer: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    """The parts of any JSON, by their places in it."""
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
    """Indexes and texts are the same or not."""
    if one.shape != other.shape:
        return math.inf
    if one.dtype.kind == other.dtype.kind == "f":
        return float(np.sum(np.square(one - other, dtype=np.float64)))
    return float(np.sum(one != other))


def _variance(one: Array, previous: Array) -> float:
    """From two photos. Outputs of different sizes can only be held against their own mean."""
    if one.shape == previous.shape:
        return _squared_distance(one, previous) / 2
    return float(one.var() * one.size) if one.dtype.kind == "f" and one.size else one.size
