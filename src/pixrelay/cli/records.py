"""One record for each file, in three formats. Names and labels stay text in all of them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Control and bidirectional characters, and the surrogates of a file name that is not UTF-8.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Where a spreadsheet would see a formula begin, including by a full-width sign. In locales with a
# decimal comma, each semicolon starts a new cell.
_FORMULA = re.compile('(^|;)(?=[\\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_CLASS = ("label", "index", "score")
_EDGES = {"xmin", "ymin", "xmax", "ymax"}
_ON_A_BOX = {"classes", "embedding", "mask", "keypoints"}  # what a box may also have
_WIDEST_PATH = 60


@dataclass(frozen=True)
class Record:
    path: str
    answer: Any = None
    error: str | None = None
    version: str | None = None  # of the model that answered
    is_final: bool = True  # False for a transient error, such as a timeout

    @property
    def classes(self) -> list[dict[str, Any]]:
        """Empty unless the answer is a classifier's."""
        return _entries(self.answer, "score")

    @property
    def boxes(self) -> list[dict[str, Any]]:
        """Empty unless the answer is a detector's."""
        entries = _entries(self.answer, "score", "box", optional=_ON_A_BOX)
        fit = (isinstance(e["box"], dict) and e["box"].keys() == _EDGES for e in entries)
        return entries if all(fit) else []

    @property
    def shares(self) -> list[dict[str, Any]]:
        """Empty unless the answer is a segmenter's."""
        is_mask = isinstance(self.answer, dict) and self.answer.keys() == {"mask", "classes"}
        return _entries(self.answer["classes"], "share") if is_mask else []

    @property
    def findings(self) -> list[tuple[str, float]]:
        """Each class, box or part of the mask, with its score or share."""
        entries = self.classes or self.boxes or self.shares
        return [
            (name_of(entry) + best_class(entry), entry["score" if "score" in entry else "share"])
            for entry in entries
        ]


def _entries(
    answer: Any, figure: str, *others: str, optional: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """The answer if it is a list of such entries, else empty. A hook may answer anything."""
    keys, entries = {"label", "index", figure, *others}, answer if isinstance(answer, list) else []
    fit = (
        isinstance(e, dict) and e.keys() - optional == keys and isinstance(e[figure], int | float)
        for e in entries
    )
    return entries if all(fit) else []


def is_vector(answer: Any) -> bool:
    return isinstance(answer, list) and {*map(type, answer)} <= {int, float}


def name_of(entry: dict[str, Any]) -> str:
    return str(entry["label"] or entry["index"])


def best_class(box: dict[str, Any]) -> str:
    """What a pipeline's classifier took the box for, as words to follow the box's own."""
    classes = _entries(box.get("classes"), "score")
    return f" ({name_of(classes[0])} {classes[0]['score']:.0%})" if classes else ""


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def csv_row(cells: Sequence[Any]) -> str:
    row = io.StringIO()
    safe = (printable(_FORMULA.sub(r"\1'", c)) if isinstance(c, str) else c for c in cells)
    csv.writer(row, lineterminator="").writerow(safe)
    return row.getvalue()


class Jsonl:
    header = None

    def line(self, record: Record) -> str:
        answer = {"prediction": record.answer, "model_version": record.version}
        return _json({"path": record.path, **({"error": record.error} if record.error else answer)})


class Csv:
    def __init__(self, top_k: int) -> None:
        ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
        self._class_columns = [f"{field}{rank}" for rank in ranks for field in _CLASS]
        self.header = csv_row(
            ["path", *self._class_columns, "prediction", "error", "model_version"]
        )

    def line(self, record: Record) -> str:
        cells = [entry[field] for entry in record.classes for field in _CLASS]
        width = len(self._class_columns)
        # With --threshold, there may be more classes than columns.
        other = None if 0 < len(cells) <= width or record.error else _json(record.answer)
        classes = (cells + [None] * width)[:width]
        return csv_row([record.path, *classes, other, record.error, record.version])


class Table:
    header = None

    def __init__(self, longest_path: int) -> None:
        self._width = min(longest_path, _WIDEST_PATH)

    def line(self, record: Record) -> str:
        if record.error:
            outcome = f"error: {record.error}"
        elif findings := record.findings:
            outcome = "  ".join(f"{figure:6.1%} {name}" for name, figure in findings)
        elif len(outcome := _json(record.answer)) > 100:
            outcome = f"{outcome[:60]}... (--format jsonl gives it all)"
        return f"{printable(record.path):{self._width}}  {printable(outcome)}"
