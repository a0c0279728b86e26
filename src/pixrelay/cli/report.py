"""What `evaluate` found, with its gates' verdicts, as text or as JSON."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from rich.cells import cell_len

from pixrelay.cli.gates import Gate, at_least, max_drop
from pixrelay.cli.records import printable
from pixrelay.cli.scoring import Findings
from pixrelay.evaluation.accuracy import SIDES, ClassScore
from pixrelay.evaluation.figures import Figure

_WIDEST_SURE_INTERVAL = 0.15
_CLASSES_SHOWN, _CONFUSIONS_SHOWN = 20, 10
_LONGEST_NAME = 40


class Report:
    def __init__(
        self,
        found: Findings,
        min_agreement: float | None,
        min_accuracy: float | None,
        drop: float | None,
    ) -> None:
        self._found, accuracy = found, found.accuracy
        self._agreement = found.agreement.figure() if found.agreement else None
        self._measurements = accuracy.measurements() if accuracy else []
        self._classes = sorted(accuracy.classes() if accuracy else [], key=_worst_first)
        self._confusions = accuracy.confusions() if accuracy else []
        self._difference = self._measurements[0].difference if accuracy else None
        self._figures = (
            [self._agreement] if self._agreement else [m.figures[0] for m in self._measurements]
        )
        self._gates = [*map(self._checked, self._judge(min_agreement, min_accuracy, drop))]
        self._is_unknown = all(math.isnan(each.value) for each in self._shown_figures())

    @property
    def has_passed(self) -> bool:
        is_whole = not (self._found.stopped or self._found.failures or self._is_unknown)
        return is_whole and all(gate.verdict == "above" for gate in self._gates)

    def as_json(self) -> str:
        found, verdicts = self._found, {gate.verdict for gate in self._gates}
        comparisons = [
            {"url": _plain(each.figures[0]), "against": _plain(each.figures[1])}
            | {"difference": _plain(each.difference)}
            for each in self._measurements
            if each.difference and not math.isnan(each.difference.value)
        ]
        report = {
            "models": found.models,
            "answered": found.answered,
            "failed": len(found.failures),
            "partial": bool(found.stopped),
            "figures": [_plain(each) for each in self._figures if not math.isnan(each.value)],
            "comparisons": comparisons,
            "classes": [*map(asdict, self._classes)],
            "confusions": [*map(asdict, self._confusions)],
            "notes": [*self._notes()],
            "gates": [*map(asdict, self._gates)],
            "verdict": next((v for v in ("below", "undecided", "above") if v in verdicts), None),
        }
        return json.dumps(report, indent=2)

    def as_text(self) -> str:
        title = f"{' against '.join(self._found.models)}, on {self._found.answered} photos"
        parts = [
            [title, *map(str, self._shown_figures())],
            self._class_table(),
            self._confusion_table(),
            [*self._notes(), *map(str, self._gates)],
        ]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)

    def _judge(
        self, min_agreement: float | None, min_accuracy: float | None, drop: float | None
    ) -> Iterator[Gate]:
        if min_agreement is not None:
            assert self._agreement
            yield at_least("--min-agreement", min_agreement, self._agreement, "agreement")
        gated = [each for each in self._measurements if each.is_gated]
        for each in gated:
            candidate = each.figures[-1]
            if min_accuracy is not None:
                subject = candidate.measure + (" of --against" if each.difference else "")
                yield at_least("--min-accuracy", min_accuracy, candidate, subject)
            if drop is not None:
                assert each.difference
                gate = max_drop(drop, each.difference)
                yield gate.naming(candidate.measure) if len(gated) > 1 else gate
        for name in self._found.accuracy.unmeasured if self._found.accuracy else ():
            for flag, limit in (("--min-accuracy", min_accuracy), ("--max-drop", drop)):
                if limit is not None:
                    yield Gate(flag, limit, "undecided", f"The {name} was not measured.")

    def _checked(self, gate: Gate) -> Gate:
        if self._found.stopped:
            return gate.on_partial_run()
        return gate.with_unanswered(len(self._found.failures)) if self._found.failures else gate

    def _shown_figures(self) -> Iterator[Figure]:
        for each in self._measurements:
            if each.difference:
                for side, figure in zip(SIDES, each.figures, strict=True):
                    yield replace(figure, measure=f"{figure.measure} of {side}")
            yield each.difference or each.figures[0]
        if self._agreement:
            yield self._agreement

    def _notes(self) -> Iterator[str]:
        found = self._found
        yield from found.notes
        yield from found.accuracy.notes if found.accuracy else ()
        graded = found.accuracy.grades if found.accuracy else {}
        if left_out := sum(photo not in graded for photo in found.failures):
            yield f"Left out {left_out} photos that got no answer."
        for number, side in enumerate(SIDES):
            if count := sum(bool(e[number]) for p, e in found.failures.items() if p in graded):
                yield f"{side} alone failed on {count} photos, which count as its mistakes."
        is_unlike = any(g.flag == "--min-agreement" and g.verdict != "above" for g in self._gates)
        if found.stopped:
            yield "This result is partial: the first photos may be unlike the rest."
        elif self._is_unknown:
            yield "These photos gave nothing to measure; give others."
        elif is_unlike and self._difference and self._difference.low > 0:
            yield "--against differs because it is better. To allow that, gate on --max-drop alone."
        elif not self._gates and any(f.high - f.low > _WIDEST_SURE_INTERVAL for f in self._figures):
            yield "Too few photos to decide much: a few hundred give a surer figure."

    def _class_table(self) -> list[str]:
        if not (self._found.accuracy and self._classes):
            return []
        unit = self._found.accuracy.unit
        measure = "Accuracy" if unit == "photos" else "AP"
        rows = [
            ["Class", unit.title(), *([*SIDES, "Difference"] if self._difference else [measure])]
        ]
        for each in self._classes[:_CLASSES_SHOWN]:
            rows.append([each.name, str(each.count), *(f"{value:.3f}" for value in each.values)])
            if self._difference:
                rows[-1].append(f"{each.values[1] - each.values[0]:+.3f}")
        return _table(rows, 1, len(self._classes))

    def _confusion_table(self) -> list[str]:
        rows = [["Truth", "Answer", *(SIDES if self._difference else ["Count"])]]
        for each in self._confusions[:_CONFUSIONS_SHOWN]:
            names = (name or "(nothing)" for name in (each.truth, each.answer))
            rows.append([*names, *map(str, each.counts)])
        return _table(rows, 2, len(self._confusions)) if self._confusions else []


def _worst_first(score: ClassScore) -> tuple[float, float, str]:
    return score.values[-1] - score.values[0], score.values[-1], score.name


def _plain(figure: Figure) -> dict[str, Any]:
    """JSON has no NaN, so an unknown standard error is null."""
    values = {each.name: getattr(figure, each.name) for each in fields(Figure)}
    return values | ({"error": None} if math.isnan(figure.error) else {})


def _table(rows: Sequence[Sequence[str]], names: int, total: int) -> list[str]:
    """The first `names` columns hold text, and the others numbers. `total` rows could be shown."""
    cells = [[_shortened(printable(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < names else padding + cell

    lines = ["  ".join(padded(*each) for each in enumerate(row)) for row in cells]
    more = total - (len(rows) - 1)
    return [*lines, f"and {more} more, which --format json lists"] if more else lines


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
