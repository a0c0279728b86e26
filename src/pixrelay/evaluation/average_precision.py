"""COCO's mean average precision, with intervals from a jackknife over groups of photos.

COCO's libraries keep their matches to themselves, so each resample would match every box again.
Here a photo's boxes are matched once, when its answer arrives, and a resample only counts.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pixrelay.evaluation.accuracy import Measurement
from pixrelay.evaluation.differences import Difference
from pixrelay.evaluation.figures import Figure
from pixrelay.tensors import Array

THRESHOLDS = np.linspace(0.5, 0.95, 10)  # the least overlaps that make a match
_MAIN = "0.50 to 0.95"
_MEASURES = {_MAIN: slice(None), "0.50": slice(1)}  # the thresholds that each averages
_RECALLS = np.linspace(0, 1, 101)
_GROUPS, _STUDENTS_T = 30, 2.045  # for a 95% interval; fewer photos than groups get none
_HIT, _FALSE, _IGNORED = 1, 0, -1


class Matches(NamedTuple):
    """What one model found in one photo."""

    found: Array  # each found box's category
    scores: Array
    outcomes: Array  # [found box, threshold]
    wanted: Array  # the category of each true box that has to be found


def match(
    found: Sequence[int],
    scores: Sequence[float],
    true: Sequence[int],
    overlaps: Array,
    crowds: Sequence[bool],
    ignored: Sequence[bool] = (),
) -> Matches:
    """`found` and `true` are the boxes' categories, with the best found box first.

    `overlaps` has a row for each found box, and a column for each true one. A true box that is
    `ignored` needn't be found, like a crowd, but it excuses only one found box.
    """
    rows, columns, is_crowd = np.array(found, int), np.array(true, int), np.array(crowds, bool)
    is_ignored = is_crowd | np.array(ignored or crowds, bool)
    outcomes = _outcomes(overlaps * (rows[:, np.newaxis] == columns), is_crowd, is_ignored)
    return Matches(rows, np.array(scores, float), outcomes, columns[~is_ignored])


class MeanAveragePrecision:
    """Of one model, with categories that are numbered from 0."""

    def __init__(self, photos: Sequence[Matches], categories: int) -> None:
        self._photos, self._categories = photos, categories

    def true_boxes(self) -> Array:
        """How many there are of each category."""
        return np.bincount(self._wanted[0], minlength=self._categories)

    def by_category(self) -> Array:
        return np.asarray(self._precisions[0].mean(1))

    def measurements(
        self, name: str, scope: str, other: Self | None = None, *, overlap: str = "IoU"
    ) -> list[Measurement]:
        """`other` is a second model's, on the same photos in the same order."""
        found = []
        for span, thresholds in _MEASURES.items():
            measure = f"{name} at {overlap} {span}{scope}"
            means = [each._means(thresholds) for each in (self, other) if each]
            figures = [self._figure(measure, each) for each in means]
            difference = self._difference(measure, means[1] - means[0]) if other else None
            found.append(Measurement(figures, difference, is_gated=span == _MAIN))
        return found

    def _figure(self, measure: str, means: Array) -> Figure:
        low, high, error = self._interval(means)
        return Figure(measure, float(means[0]), max(low, 0.0), high, error)

    def _difference(self, measure: str, means: Array) -> Difference:
        interval, sample = self._interval(means), (len(self._photos), self._least_margin)
        return Difference(f"difference in {measure}", float(means[0]), *interval, *sample)

    def _interval(self, means: Array) -> tuple[float, float, float]:
        """Its ends, and the standard error, which is NaN if the photos are too few to give one."""
        if len(self._photos) < _GROUPS or np.isnan(means).any():
            return -1.0, 1.0, math.nan
        value, error = float(means[0]), math.sqrt(_GROUPS - 1) * float(means[1:].std())
        margin = max(_STUDENTS_T * error, self._least_margin)
        # AP is biased when a category has few boxes, and more so for a weaker model. That bias
        # falls with the square root of the sample size, so a jackknife estimates only half of it.
        bias = 2 * (_GROUPS - 1) * (float(means[1:].mean()) - value)
        low, high = value - margin - max(bias, 0), value + margin - min(bias, 0)
        return max(low, -1), min(high, 1), error

    @cached_property
    def _least_margin(self) -> float:
        """A sample with no errors has no spread, so the rule of three gives its margin.

        A photo of a rare category weighs more in the mean, so this uses Kish's effective size.
        """
        wanted, photos = self._wanted
        weights = np.bincount(photos, 1 / self.true_boxes()[wanted])
        return float(3 * np.sum(weights**2) / weights.sum() ** 2) if len(wanted) else 1

    @cached_property
    def _wanted(self) -> tuple[Array, Array]:
        """Each true box's category, and its photo's number."""
        wanted = [photo.wanted for photo in self._photos]
        photos = np.arange(len(wanted)).repeat([*map(len, wanted)] or 0)
        return np.concatenate([np.zeros(0, int), *wanted]), photos

    def _means(self, thresholds: slice) -> Array:
        """The mAP of all photos, and then without each group. NaN where there is no true box."""
        precisions = self._precisions[..., thresholds].mean(2)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nansum(precisions, 1) / np.isfinite(precisions).sum(1))

    @cached_property
    def _precisions(self) -> Array:
        """Average precisions by [sample, category, threshold], for the samples of `_means`."""
        precisions = np.full((1 + _GROUPS, self._categories, len(THRESHOLDS)), math.nan)
        if not self._photos:
            return precisions
        found, scores, outcomes, wanted = map(np.concatenate, zip(*self._photos, strict=True))
        groups = np.arange(len(self._photos)) % _GROUPS
        found_in = groups.repeat([len(photo.found) for photo in self._photos])
        wanted_in = groups.repeat([len(photo.wanted) for photo in self._photos])
        best_first = np.argsort(-scores, kind="stable")
        found = found[best_first]
        for category in np.unique(wanted):
            boxes, true_groups = best_first[found == category], wanted_in[wanted == category]
            # Most boxes match nothing, and only lower the rank of those that do.
            matched = np.flatnonzero(outcomes[boxes].any(1))
            its_groups, its_outcomes = found_in[boxes], outcomes[boxes[matched]].T
            for sample, left_out in enumerate([-1, *range(_GROUPS)]):
                if count := int(np.count_nonzero(true_groups != left_out)):
                    kept = its_groups != left_out
                    ranks, its = kept.cumsum()[matched], its_outcomes * kept[matched]
                    precisions[sample, category] = _average_precision(its, ranks, count)
        return precisions


def _outcomes(overlaps: Array, is_crowd: Array, is_ignored: Array) -> Array:
    """Each found box in turn takes the free true box that it overlaps most, at each threshold.

    It takes an ignored one only if nothing else fits, and then counts neither way. A crowd stays
    free.
    """
    outcomes = np.full((len(overlaps), len(THRESHOLDS)), _FALSE, np.int8)
    # In COCO, the last of equals wins.
    overlaps, is_crowd, is_ignored = overlaps[:, ::-1], is_crowd[::-1], is_ignored[::-1]
    is_free = np.ones((len(THRESHOLDS), len(is_crowd)), bool)
    for row in np.flatnonzero((overlaps >= THRESHOLDS[0]).any(1)):
        fits = is_free & (overlaps[row] >= THRESHOLDS[:, np.newaxis])
        levels = np.flatnonzero(fits.any(1))
        taken = np.where(fits[levels], overlaps[row] - is_ignored, -np.inf).argmax(1)
        outcomes[row, levels] = np.where(is_ignored[taken], _IGNORED, _HIT)
        is_free[levels, taken] = is_crowd[taken]
    return outcomes


def _average_precision(outcomes: Array, ranks: Array, true_boxes: int) -> Array:
    """For each threshold. `ranks` are the places of these boxes among all that were found."""
    hits, counted = (outcomes == _HIT).cumsum(1), ranks - (outcomes == _IGNORED).cumsum(1)
    at = np.nonzero(outcomes == _HIT)
    precisions = np.zeros((len(THRESHOLDS), true_boxes))  # at the first hit, the second, and so on
    precisions[at[0], hits[at] - 1] = hits[at] / counted[at]
    envelope = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]
    recalls = np.arange(1, true_boxes + 1) / true_boxes
    return np.asarray(envelope[:, recalls.searchsorted(_RECALLS)].mean(1))
