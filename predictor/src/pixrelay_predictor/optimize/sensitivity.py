"""Calibrates a model's layers for INT8, and measures which of them harm its outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pixrelay.errors import StartupError
from pixrelay.tensors import Array, Tensors
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, gist
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.int8 import Unit, rounded, with_int8
from pixrelay_predictor.openvino.layers import (
    gathered,
    layers_by_input,
    nodes_of,
    statistics_graph,
    with_plain_weights,
)
from pixrelay_predictor.openvino.tuning import Precision, Tuning, has_vnni, processor
from pixrelay_predictor.optimize.judge import Judge, rounds
from pixrelay_predictor.optimize.progress import tracked

Units = tuple[Unit, ...]

_NEGLIGIBLE_WORK = 0.001  # of the total; quantizing such layers, often heads, gains nothing
_FIRST_CUTS = (0.5, 0.8, 0.95)  # cumulative shares of the work, least noisy layers first
_MOST_PROBES = 14  # builds that are compiled to find the sensitive layers
_NOTICEABLE_WORK = 0.02  # of the whole; less than this in INT8 gains no measurable time
_LEAST_PROGRESS = 0.7  # a selection is tried only if it cuts the last one's error to this share


class Layers:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._graph = judge, with_plain_weights(judge.fp32.graph)
        # Calibrate on the last photos, so that no build is accepted early on its calibration data.
        self.photos = judge.for_choosing[-_affordable(judge, seconds=15, fewest=32, most=100) :]
        try:
            units = self._calibrated()
        except RuntimeError as error:
            raise StartupError(
                f"OpenVINO can't calibrate it ({gist(error)}); leave --calibration out"
            ) from None
        self._work = _work(units)
        self.all = tuple(unit for unit in units if unit.work >= _NEGLIGIBLE_WORK * self._work)

    def share(self, units: Units) -> float:
        """These units' share of the work of all the layers that have weights."""
        return _work(units) / self._work if units else 0

    def build(self, units: Units, precision: Precision) -> Conversion:
        tuning = Tuning(precision, needs_vnni=bool(units) and has_vnni(), processor=processor())
        fp32 = replace(self._judge.fp32, tuning=tuning)
        if not units:
            return fp32
        return replace(fp32, graph=with_int8(self._graph, units), quantization="INT8")

    def safer_selections(self) -> list[Units]:
        """Ever smaller sets of INT8 layers, dropping first those with most error for their work."""
        harms = self._harms()
        parts = sorted(harms, key=lambda part: harms[part] / _work(part))
        selections: list[Units] = []
        last_harm = sum(harms.values())
        for count in range(len(parts) - 1, 0, -1):
            harm = sum(harms[part] for part in parts[:count])
            if harm <= _LEAST_PROGRESS * last_harm or count == 1:
                selections.append(sum(parts[:count], ()))
                last_harm = harm
        # Of selections that are about as fast, only the safest is worth a trial.
        distinct = selections[-1:]
        for units in reversed(selections):
            if self.share(units) >= self.share(distinct[0]) + _NOTICEABLE_WORK:
                distinct.insert(0, units)
        return distinct

    def _calibrated(self) -> Units:
        if not (groups := layers_by_input(self._graph)):
            return ()
        graph = statistics_graph(self._graph, groups)
        engine = OpenVinoEngine(graph, [*map(str, range(len(graph.outputs)))], "FP32", None)
        steps = tracked([*rounds(self.photos)], f"Calibrating on {len(self.photos)} photos")
        found = gathered(
            groups, (run for each in steps for run in self._judge.outputs(each, engine))
        )
        # Without VNNI, two products must fit in 16 bits, which leaves 7 for a weight.
        nodes, top = nodes_of(self._graph), 127 if has_vnni() else 63
        return tuple(
            rounded(nodes[layers[0].name], layers, seen, top)
            for layers, seen in zip(groups, found, strict=True)
            if seen.is_roundable
        )

    def _harms(self) -> dict[Units, float]:
        """The output error with each group of layers in INT8 by itself, for about a dozen groups.

        A build for each layer would take too long. So similar layers are tried together, and the
        most harmful groups are then split by their position in the graph.
        """
        if len(parts := _alike(self.all)) < 2:
            return {}
        photos = self._judge.for_choosing[: _affordable(self._judge, seconds=3, fewest=4, most=16)]
        expected = self._judge.outputs(photos)

        def harm(part: Units) -> float:
            try:
                got = self._judge.outputs(photos, self.build(part, "FP32").engine())
            except RuntimeError:  # one of these layers can't run in INT8
                return len(expected[0])  # the largest error that there is
            return _error(got, expected)

        harms = {part: harm(part) for part in tracked(parts, "Looking for sensitive layers")}
        for _ in tracked(range((_MOST_PROBES - len(parts)) // 2), "Narrowing them down"):
            large = [
                part for part in harms if len(part) > 1 and self.share(part) > _NOTICEABLE_WORK
            ]
            if worst := max(large, key=harms.__getitem__, default=()):
                del harms[worst]
                halves = _cut(sorted(worst, key=self.all.index), [0.5])
                harms |= {half: harm(half) for half in halves}
        return harms


def _alike(units: Units) -> list[Units]:
    """Groups layers that lie in one section of the graph, and have similar predicted noise.

    The sections meet at the last convolution. Noise is magnified quite differently in convolutions
    and in the attention that may follow them, which no prediction for a single layer can show.
    """
    last = max((index for index, unit in enumerate(units) if not unit.is_dense), default=0)
    smaller, larger = sorted((units[:last], units[last:]), key=_work)
    parts = _cut(sorted(larger, key=lambda unit: unit.noise / unit.work), _FIRST_CUTS)
    return [*parts, smaller] if smaller else parts


def _affordable(judge: Judge, *, seconds: float, fewest: int, most: int) -> int:
    """How many photos FP32 runs in that CPU time."""
    return max(fewest, min(most, int(seconds / judge.seconds)))


def _work(units: Sequence[Unit]) -> float:
    return sum(unit.work for unit in units)


def _cut(units: Sequence[Unit], shares: Sequence[float]) -> list[Units]:
    """Splits the units into consecutive groups, at those cumulative shares of their work."""
    works = np.array([unit.work for unit in units])
    numbers = np.searchsorted(shares, (works.cumsum() - works / 2) / works.sum())
    return [
        tuple(u for u, n in zip(units, numbers, strict=True) if n == each)
        for each in np.unique(numbers)
    ]


def _error(got: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """A relative error that weighs all outputs alike. On few photos, it is finer than agreement."""
    errors = [
        sum(_relative_error(one[name], wanted) for name, wanted in other.items())
        for one, other in zip(got, expected, strict=True)
    ]
    return float(np.sqrt(errors).mean() ** 2)  # the roots keep one outlier from dominating


def _relative_error(got: Array, wanted: Array) -> float:
    """From 0 to 1."""
    if got.shape != wanted.shape:
        return 1
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    error = float(np.square(got - wanted).sum())
    return error and error / (error + float(np.square(wanted).sum())) if math.isfinite(error) else 1
