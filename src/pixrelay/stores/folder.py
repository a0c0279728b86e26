"""A folder on this machine, as a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pixrelay.settings import MIB
from pixrelay.stores import Entry, Store, StoreError, is_hidden


class Folder(Store):
    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.address = str(self._root)

    def entries(self) -> list[Entry]:
        with self._as_store_error():
            return sorted(self._walk(self._root))

    def read(self, entry: Entry) -> Iterator[bytes]:
        with self._as_store_error(), (self._root / entry.path).open("rb") as file:
            yield from iter(lambda: file.read(8 * MIB), b"")
            if _entry(entry.path, os.fstat(file.fileno())) != entry:
                raise StoreError(f"{entry.path} changed while it was being read")

    def _walk(self, folder: Path) -> Iterator[Entry]:
        for path in folder.iterdir():
            if is_hidden(path.name) or path.name == "lost+found":  # only root may read that
                continue
            with suppress(FileNotFoundError):  # it is being deleted
                if path.is_dir():
                    yield from self._walk(path)
                elif path.is_file():
                    yield _entry(path.relative_to(self._root).as_posix(), path.stat())

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"can't read {error.filename or self._root}: {error.strerror}"
            ) from None


def _entry(path: str, status: os.stat_result) -> Entry:
    # `cp -p`, rsync and tar preserve a file's mtime, but they can't preserve its ctime.
    return Entry(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
