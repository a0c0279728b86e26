"""A proportion measured on a sample of photos, with its confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Count = tuple[float, float]  # For one photo: how many items were right, and how many there were.
Verdict = Literal["above", "below", "undecided"]
Z = 1.96  # for 95%


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float  # NaN: the photos held nothing to measure
    low: float = 0.0
    high: float = 1.0
    error: float = 0.0  # the standard error, from how much the photos differ among themselves

    def __str__(self) -> str:
        if math.isnan(self.value):
            return f"unknown ({self.measure}), as these photos gave nothing to compare"
        return f"{self.value:.3f} ({self.measure}), 95% interval {self.low:.3f} to {self.high:.3f}"

    def against(self, least: float) -> Verdict:
        return "above" if self.low >= least else "below" if self.high < least else "undecided"


def share(measure: str, counts: Sequence[Count]) -> Figure:
    """The proportion of items that were right, with its Wilson interval.

    The boxes or pixels of one photo are not independent, so the interval uses Kish's effective
    sample size, which is at most the number of photos. That errs on the wide side.
    """
    if not (whole := sum(of for _, of in counts)):
        return Figure(measure, math.nan)
    value = float(sum(right for right, _ in counts) / whole)
    doubt = Z**2 * sum(of**2 for _, of in counts) / whole**2
    centre = (value + doubt / 2) / (1 + doubt)
    margin = math.sqrt(doubt * value * (1 - value) + doubt**2 / 4) / (1 + doubt)
    low, high = max(0.0, min(value, centre - margin)), min(1.0, max(value, centre + margin))
    error = math.sqrt(sum((right - value * of) ** 2 for right, of in counts)) / whole
    return Figure(measure, value, low, high, error)
