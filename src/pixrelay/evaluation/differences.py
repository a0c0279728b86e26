"""How much better a second model is than a first, when both answered the same photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pixrelay.evaluation.figures import Figure, Z

_Z_OF_POWER = 0.84  # for a test that passes four times in five
_HALVINGS = 40


@dataclass(frozen=True)
class Difference(Figure):
    """The second model's figure less the first's."""

    photos: int = 0
    # The margin that remains if the two never differ, for the kinds of photo that weren't drawn.
    least_margin: float = 1.0

    def __str__(self) -> str:
        if math.isnan(self.value):
            return super().__str__()
        interval = f"95% interval {self.low:+.3f} to {self.high:+.3f}"
        return f"{self.value:+.3f} ({self.measure}), {interval}"

    def photos_needed(self, drop: float) -> int | None:
        """With how many photos an equally good model is shown to be at most `drop` worse.

        This is the sample size of a non-inferiority test with a power of 80%, if the models go on
        differing as often as they did. None if these photos allow no estimate.
        """
        if not (drop > 0 and math.isfinite(self.error)):
            return None
        for_spread = ((Z + _Z_OF_POWER) * self.error / drop) ** 2
        needed = math.ceil(self.photos * (for_spread + self.least_margin / drop))
        step = int(10 ** max(len(str(needed)) - 2, 0))  # More digits would feign precision.
        return math.ceil(needed / step) * step


def paired_shares(measure: str, first: Sequence[bool], second: Sequence[bool]) -> Difference:
    """The difference of two shares of right answers, with Tango's score interval.

    Only the photos that one model alone gets right bear on it. Like Wilson's interval, it keeps a
    width when there are none.
    """
    measure = f"difference in {measure}"
    if not (photos := len(first)):
        return Difference(measure, math.nan, -1, error=math.nan)
    changes = [after - before for before, after in zip(first, second, strict=True)]
    gained, lost = changes.count(1), changes.count(-1)
    value = (gained - lost) / photos

    def is_plausible(difference: float) -> bool:
        # The likeliest share of lost photos, given this difference, is the root of a quadratic.
        linear = (2 * photos - gained + lost) * difference - gained - lost
        square = linear**2 + 8 * photos * lost * difference * (1 - difference)
        share_lost = (math.sqrt(max(square, 0)) - linear) / (4 * photos)
        variance = (2 * share_lost + difference * (1 - difference)) / photos
        return (value - difference) ** 2 <= Z**2 * variance

    def bound(outside: float) -> float:
        inside = value
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return outside

    error = math.sqrt(gained + lost) / photos  # as it is if the models are equally good
    return Difference(measure, value, bound(-1), bound(1), error, photos, Z**2 / photos)
