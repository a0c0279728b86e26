"""The CSV file of the photos that a model answered wrongly, or not at all."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.files import unused_names, write_atomically
from pixrelay.cli.records import csv_row, printable
from pixrelay.cli.scoring import Findings
from pixrelay.evaluation.accuracy import Confusion, Grade

_COLUMNS = ("answer", "score", "mistake")  # for each model


def write_mistakes(file: Path, found: Findings) -> None:
    if found.stopped and file.exists():  # A partial result must not replace an earlier one.
        file = next(unused_names(file))
    prefixes = ("", "against_")[: len(found.models)]
    header = ["path", "truth", *(prefix + name for prefix in prefixes for name in _COLUMNS)]
    lines = [f"{csv_row(row)}\n".encode() for row in (header, *_rows(found))]
    write_atomically({file: lambda output: output.writelines(lines)})
    what = "a partial list of " if found.stopped else ""
    click.echo(printable(f"Wrote {what}{len(lines) - 1} photos with mistakes to {file}"), err=True)


def _rows(found: Findings) -> Iterator[list[Any]]:
    assert found.accuracy
    ungraded, no_errors = [Grade()] * len(found.models), [None] * len(found.models)
    for photo in found.accuracy.photos:
        grades = found.accuracy.grades.get(photo, ungraded)
        if photo in found.failures or any(grade.confusions for grade in grades):
            row: list[Any] = [photo, found.accuracy.truth(photo)]
            for grade, error in zip(grades, found.failures.get(photo, no_errors), strict=True):
                mistake = ", ".join(map(_in_words, grade.confusions))
                row += [grade.answer, grade.score, f"no answer: {error}" if error else mistake]
            yield row


def _in_words(confusion: Confusion) -> str:
    truth, answer = confusion
    if truth is None:
        return f"extra {answer}"
    return f"missed {truth}" if answer is None else f"{truth} taken for {answer}"
