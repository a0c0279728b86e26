"""Finds the fastest build that agrees with FP32.

A build is a selection of layers in INT8, and a precision for the rest. Builds are tried from the
fastest down, on half of the photos, and each is dropped as soon as it has clearly lost. The winner
is then judged on the other half.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pixrelay.errors import ModelError, StartupError
from pixrelay.evaluation.figures import Figure
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.tuning import Precision, has_bf16, processor
from pixrelay_predictor.optimize.judge import Judge, Score
from pixrelay_predictor.optimize.progress import say
from pixrelay_predictor.optimize.sensitivity import Layers, Units

log = logging.getLogger(__name__)

# The best of several builds is often just lucky, so it must pass by this many standard errors.
_MARGIN = 1.645
_LUCK = 2  # standard errors by which a build may still improve on the photos that are left
_LEAST_GAIN = 1.03  # the speed-up that makes a lower precision worthwhile
# How many photos a build must run before it is dropped as slow, dropped as wrong, or accepted.
_TO_TIME, _TO_FAIL, _TO_PASS = 16, 24, 100
_SECONDS_TO_TIME = 1  # the least CPU time for a timing, so a quick model runs more photos
_PASSES, _SLOWER, _FAILS, _CLOSE = "passes", "no faster", "agrees too little", "too close to call"


class Build(NamedTuple):
    units: Units
    precision: Precision


@dataclass
class Result:
    verdict: str
    score: Score | None = None  # None: it gave no answers

    @property
    def speed_up(self) -> float:
        return self.score.speed_up if self.score else 0


class Search:
    def __init__(self, judge: Judge, least: float, *, only_int8: bool) -> None:
        self._judge, self._least, self._only_int8 = judge, least, only_int8
        self._layers = Layers(judge)
        self._results: dict[Build, Result] = {}
        if only_int8 and not self._layers.all:
            raise StartupError("it has no layer that could run in INT8; leave --int8 out")

    def fastest_build(self) -> Conversion:
        """Prints what was tried. Raises StartupError if nothing may be written."""
        while build := self._fastest():
            conversion, result = self._layers.build(*build), self._results[build]
            step = f"Judging {self._name(build)} on the held-out photos"
            try:
                *_, score = self._judge.scores(conversion, self._judge.held_out, step)
            except (ModelError, RuntimeError) as error:
                result.verdict = f"fails on a held-out photo: {gist(error)}"
                continue
            self._check_evidence(score.agreement)
            if not score.agreement.value < self._least:
                result.verdict = "written"
                print(*self._table(), *self._summary(score), sep="\n")
                return conversion
            result.verdict = f"got only {score.agreement.value:.3f} on the held-out photos"
        print(*self._table(), sep="\n")
        if self._only_int8:
            raise StartupError(
                f"INT8 agrees too little with FP32 (--min-agreement is {self._least}), so nothing "
                "was written; try other photos, or leave --int8 out"
            )
        print(f"No build is faster than FP32 and passes --min-agreement, {self._least}.")
        return self._layers.build((), "FP32")

    def _fastest(self) -> Build | None:
        """The fastest build that passes on the first half of the photos."""
        floor = 0 if self._only_int8 else _LEAST_GAIN
        best, to_beat = None, floor
        for series in self._series():
            for build in series:
                result = self._result(build, to_beat)
                if result.verdict == _PASSES and result.speed_up > to_beat:
                    best, to_beat = build, max(floor, result.speed_up / _LEAST_GAIN)
                    break
                if 0 < result.speed_up <= to_beat:
                    break
        return best

    def _series(self) -> Iterator[Iterable[Build]]:
        """Each series starts with its fastest build. A later series rounds less, so wins ties."""
        if has_bf16():
            yield self._builds("BF16")
        yield self._builds("FP32")
        if has_bf16() and not self._only_int8:  # where INT8 is slow, this may beat all of it
            yield [Build((), "BF16")]

    def _builds(self, precision: Precision) -> Iterator[Build]:
        """Lazy, so that the search for sensitive layers runs only if the all-INT8 build fails."""
        if self._layers.all:
            yield Build(self._layers.all, precision)
            yield from (Build(units, precision) for units in self._safer)

    @cached_property
    def _safer(self) -> list[Units]:
        return self._layers.safer_selections()

    def _result(self, build: Build, to_beat: float) -> Result:
        known = self._results.get(build)
        if not known or (known.verdict == _SLOWER and known.speed_up > to_beat):
            self._results[build] = known = self._tried(build, to_beat)
            say(self._row(build, known))
        return known

    def _tried(self, build: Build, to_beat: float) -> Result:
        photos, step = self._judge.for_choosing, f"Trying {self._name(build)}"
        try:
            for score in self._judge.scores(self._layers.build(*build), photos, step):
                figure = score.agreement
                is_timed = score.photos >= max(_TO_TIME, _SECONDS_TO_TIME / score.seconds)
                if is_timed and score.speed_up <= to_beat:
                    return Result(_SLOWER, score)
                may_fail = score.photos >= min(_TO_FAIL, len(photos))
                if may_fail and self._falls_short(build, figure, score.photos / len(photos)):
                    return Result(_FAILS if figure.value < self._least else _CLOSE, score)
                if score.photos >= _TO_PASS and figure.low >= self._least:
                    break
        except (ModelError, RuntimeError) as error:
            log.debug("%s failed", self._name(build), exc_info=True)
            return Result(f"fails: {gist(error)}")
        self._check_evidence(figure)
        return Result(_PASSES if score.speed_up > to_beat else _SLOWER, score)

    def _falls_short(self, build: Build, figure: Figure, done: float) -> bool:
        """Whether it would miss its margin even with luck. `done` is the share of photos run."""
        margin = 0 if self._is_last_resort(build) else _MARGIN
        errors = _LUCK * math.sqrt(1 - done) - margin * math.sqrt(done)
        return figure.value + errors * figure.error < self._least

    def _is_last_resort(self, build: Build) -> bool:
        """Whether this is the safest INT8 build under --int8, which then needs no safety margin."""
        if not (self._only_int8 and build.precision == "FP32"):
            return False
        if build.units == self._layers.all:
            return len(build.units) == 1
        return build.units == self._safer[-1]

    def _check_evidence(self, agreement: Figure) -> None:
        if self._least and math.isnan(agreement.value):
            raise StartupError(
                "the builds can't be judged, as these photos gave nothing to compare, so nothing "
                "was written; give other photos"
            )

    def _name(self, build: Build) -> str:
        if not build.units:
            return build.precision
        return f"INT8 for {self._layers.share(build.units):.0%}, the rest {build.precision}"

    def _table(self) -> Iterator[str]:
        yield f"On {processor()}:"
        yield f"{'Build':30}{'Speed-up':>9}{'Agreement':>11}{'Photos':>8}  Result"
        for build, result in sorted(self._results.items(), key=lambda item: -item[1].speed_up):
            yield self._row(build, result)
        yield f"{'FP32':30}{1:8.2f}x{1:11.3f}"

    def _row(self, build: Build, result: Result) -> str:
        figures = ""
        if score := result.score:
            figures = f"{score.speed_up:8.2f}x{score.agreement.value:11.3f}{score.photos:8}"
        return f"{self._name(build):30}{figures:28}  {result.verdict}"

    def _summary(self, score: Score) -> Iterator[str]:
        yield (
            f"Calibrated on {len(self._layers.photos)} photos, and held out {score.photos}. "
            "On those that were held out:"
        )
        yield f"Agreement with FP32: {score.agreement}"
        yield (
            f"Speed-up: {score.speed_up:.2f}x (a photo takes {score.seconds * 1e3:.1f} ms of one "
            f"core, and {score.seconds * score.speed_up * 1e3:.1f} ms in FP32)"
        )
        if score.speed_up <= 1:
            yield "This build is no faster than FP32, for this model on this processor."
        if score.agreement.against(self._least) == "undecided":
            yield (
                f"Too few photos to decide: --min-agreement {self._least} is inside the interval, "
                "so another sample might give the other verdict."
            )
