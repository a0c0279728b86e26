"""Collects a folder's embeddings in a .npy file, with a list of their files beside it."""

import os
from contextlib import suppress
from pathlib import Path

import click
import numpy as np

from pixrelay.cli.files import unused_names, write_atomically
from pixrelay.cli.labelling import PHOTO_NAME
from pixrelay.cli.records import Record, is_vector, printable
from pixrelay.errors import BadInputError, StartupError
from pixrelay.tensors import Array


class Vectors:
    def __init__(self, output: Path) -> None:
        if not _may_replace_listing(output):
            raise StartupError(
                f"--output would replace {output.with_suffix('.txt')}, which is not the list of "
                f"an earlier {output.name}; move it, or choose another name"
            )
        self._output = output
        self._paths: list[str] = []
        self._rows: list[Array] = []
        self._version: str | None = None

    def add(self, record: Record) -> None:
        path, answer = printable(record.path), record.answer
        if record.error:
            click.echo(f"{path}: {printable(record.error)}", err=True)
            return
        if record.boxes:
            raise BadInputError("FILE.npy has one vector for each photo; boxes need --output DIR/")
        if not is_vector(answer):
            raise BadInputError("--output needs vectors; start the server with --task embedding")
        if self._rows and len(answer) != len(self._rows[0]):
            raise BadInputError(f"{path} got {len(answer)} numbers, not {len(self._rows[0])}")
        self._paths.append(path)
        self._version = record.version
        self._rows.append(np.array(answer, np.float32))

    def save(self, *, is_partial: bool) -> None:
        if not self._rows:
            return
        output = self._output
        # A partial result must not replace an earlier one. Also recheck FILE.txt, which the user
        # may have created during the run.
        if (is_partial and output.exists()) or not _may_replace_listing(output):
            output = next(n for n in unused_names(output) if not n.with_suffix(".txt").exists())
        listing, vectors = output.with_suffix(".txt"), np.stack(self._rows)
        lines = (f"{path}\n".encode() for path in self._paths)
        write_atomically(
            {output: lambda f: np.save(f, vectors), listing: lambda f: f.writelines(lines)}
        )
        what = "{} x {} numbers".format(*vectors.shape)
        what = f"a partial result of {what}" if is_partial else what
        source = printable(f" from version {self._version}") if self._version else ""
        click.echo(f"Wrote {what}{source} to {output}, and their files to {listing}")


def _may_replace_listing(output: Path) -> bool:
    """The user names only FILE.npy, so FILE.txt must be absent, or list that file's photos."""
    listing = output.with_suffix(".txt")
    with suppress(OSError, ValueError, EOFError):
        rows, paths = (
            np.lib.format.open_memmap(output, "r"),
            listing.read_text("utf-8").splitlines(),
        )
        is_file = (PHOTO_NAME.search(path) or os.path.isfile(path) for path in paths)  # noqa: PTH113
        return rows.dtype == np.float32 and rows.shape[:-1] == (len(paths),) and any(is_file)
    return not os.path.lexists(listing)
