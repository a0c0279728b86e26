"""One shard's Parquet files, and the paths that have a row in them.

A shard's parts are numbered, and a part is created only if its number is free. The writer of part N
has read all earlier parts, and skips their paths. So no row is repeated, even if two processes run
one shard, or a killed process's last upload arrives after the restart.
"""

import io
import re
import sqlite3
import threading
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from pixrelay.cli.records import Record
from pixrelay.cli.sources import Shard, as_utf8, identity_of
from pixrelay.errors import StartupError, first_line
from pixrelay.stores import PATIENCE, Place, retried

PART_NAME = re.compile(r"part-(?P<shard>\d{5,})-(?P<number>\d{6,})\.parquet")
_MOST_ROWS, _MOST_BYTES = 5000, 8 << 20  # Writing a part takes several times its size in memory.
# The first parts are written early, so that a run that is often killed still makes progress.
_FIRST_SECONDS, _MOST_SECONDS = 1.0, 60.0
_TYPES = {"prediction": pa.string(), "embedding": pa.list_(pa.float32())}


class _Row(NamedTuple):
    path: str
    answer: Any
    error: bytes | None
    version: str | None


class Parts:
    """`load` and `write` block. Rows may be added while one `write` runs in a thread."""

    def __init__(self, output: Place, shard: Shard, column: str) -> None:
        self._output, self._shard, self._column = output, shard, column
        self._written = _PathSet()
        self._number = 0  # of the next part
        self._rows: dict[str, _Row] = {}
        self._bytes = 0
        self._seconds, self._begun = _FIRST_SECONDS, monotonic()

    def load(self) -> None:
        """Reads which paths have a row already."""
        sizes = {
            int(name["number"]): entry.size
            for entry in self._output.walk(PATIENCE)
            if (name := PART_NAME.fullmatch(entry.path))
            and int(name["shard"]) == self._shard.number
        }
        for number, size in sizes.items():
            self._read_paths(number, _Ranges(self._output, self._name(number), size))
        self._number = max(sizes, default=-1) + 1

    def has(self, path: str) -> bool:
        return path in self._written

    def add(self, record: Record) -> None:
        answer: Any = None
        if not record.error:
            is_json = self._column == "prediction"
            answer = orjson.dumps(record.answer) if is_json else np.array(record.answer, np.float32)
            self._bytes += len(answer) if is_json else answer.nbytes
        error = as_utf8(record.error) if record.error else None
        if not self._rows:
            self._begun = monotonic()
        self._rows[record.path] = _Row(record.path, answer, error, record.version)

    @property
    def is_due(self) -> bool:
        is_full = len(self._rows) >= _MOST_ROWS or self._bytes >= _MOST_BYTES
        return is_full or monotonic() - self._begun > self._seconds

    def take(self) -> list[_Row]:
        """Removes the rows that were added, for `write`."""
        rows, self._rows, self._bytes = [*self._rows.values()], {}, 0
        self._seconds = min(2 * self._seconds, _MOST_SECONDS)
        return rows

    def write(self, rows: list[_Row]) -> None:
        while rows := [row for row in rows if row.path not in self._written]:
            name = self._name(self._number)
            if retried(partial(self._output.create, name, self._parquet(rows))):
                self._written.add(row.path for row in rows)
                rows = []
            else:
                self._read_paths(self._number, io.BytesIO(retried(partial(self._output.get, name))))
            self._number += 1

    def _name(self, number: int) -> str:
        return f"part-{self._shard.number:05}-{number:06}.parquet"

    def _parquet(self, rows: list[_Row]) -> bytes:
        paths, answers, errors, versions = zip(*rows, strict=True)
        columns = {
            "path": pa.array([*map(as_utf8, paths)], pa.string()),
            self._column: pa.array(answers, _TYPES[self._column]),
            "error": pa.array(errors, pa.string()),
            "model_version": pa.array(versions, pa.string()),
        }
        pq.write_table(pa.table(columns), file := io.BytesIO(), use_dictionary=["model_version"])
        return file.getvalue()

    def _read_paths(self, number: int, file: io.IOBase) -> None:
        try:
            table = pq.ParquetFile(file, pre_buffer=False).read(["path"], use_threads=False)
            self._written.add(table["path"].to_pylist())
        except (pa.ArrowException, OSError, KeyError) as error:
            raise StartupError(
                f"{self._output.address}/{self._name(number)} is damaged ({first_line(error)}); "
                "delete it, and its rows are made again"
            ) from None


class _PathSet:
    """A set in a temporary SQLite database, which spills to an unnamed file above 2 MB."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE paths (hash BLOB PRIMARY KEY) WITHOUT ROWID")
        self._lock = threading.Lock()

    def __contains__(self, path: str) -> bool:
        with self._lock:
            query = "SELECT 1 FROM paths WHERE hash = ?"
            return bool(self._database.execute(query, [identity_of(path)]).fetchall())

    def add(self, paths: Iterable[str]) -> None:
        hashes = sorted([identity_of(path)] for path in paths)
        try:
            with self._lock, self._database:
                self._database.executemany("INSERT OR IGNORE INTO paths VALUES (?)", hashes)
        except sqlite3.OperationalError as error:
            raise StartupError(
                f"can't keep the finished paths in a temporary file: {error}; see TMPDIR"
            ) from None


class _Ranges(io.RawIOBase):
    """A stored file that is read piece by piece, so that one column costs only its own bytes."""

    def __init__(self, store: Place, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._position + size)
        span, self._position = range(self._position, end), end
        return retried(partial(self._store.get, self._path, span)) if span else b""
