"""Collects a folder's embeddings in a .npy file, with a list of their files beside it."""

from pathlib import Path

import click
import numpy as np

from pixrelay.cli.records import Record, printable
from pixrelay.errors import BadInputError, StartupError
from pixrelay.tensors import Array


class Vectors:
    def __init__(self, output: Path) -> None:
        self._output = output
        self._paths: list[str] = []
        self._rows: list[Array] = []
        self._version: str | None = None

    def add(self, record: Record) -> None:
        path, answer = printable(record.path), record.answer
        if record.error:
            click.echo(f"{path}: {printable(record.error)}", err=True)
            return
        if not (isinstance(answer, list) and all(type(value) in (int, float) for value in answer)):
            raise BadInputError("--output needs vectors; start the server with --task embedding")
        if self._rows and len(answer) != len(self._rows[0]):
            raise BadInputError(f"{path} got {len(answer)} numbers, not {len(self._rows[0])}")
        self._paths.append(path)
        self._version = record.version
        self._rows.append(np.array(answer, np.float32))

    def save(self, *, is_partial: bool) -> None:
        if not self._rows:
            return
        listing = self._output.with_suffix(".txt")
        try:
            np.save(self._output, np.stack(self._rows))
            listing.write_text("".join(f"{path}\n" for path in self._paths), "utf-8")
        except OSError as error:
            raise StartupError(f"can't write {error.filename}: {error.strerror}") from None
        size = f"{len(self._rows)} x {len(self._rows[0])}"
        size = f"a partial result of {size}" if is_partial else size
        source = printable(f" from version {self._version}") if self._version else ""
        click.echo(f"Wrote {size} numbers{source} to {self._output}, and their files to {listing}")
