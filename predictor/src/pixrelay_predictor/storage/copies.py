"""Local copies of a store's files: whole or absent, and kept for as long as any process uses them.

A copy is named after its files' stamps, so it never changes. Its users hold a shared lock on its
folder, and only a folder that nobody holds is deleted.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic

from pixrelay.errors import StartupError, quoted
from pixrelay.settings import MIB
from pixrelay.stores import Entry, Store, StoreError

log = logging.getLogger(__name__)

_REPORT_EVERY = 3.0


class Copies:
    def __init__(self, store: Store, cache: Path, subject: str) -> None:
        """`subject` names what the copies are of, so that a newer one replaces an older."""
        self._store = store
        self._root = cache / "downloads" / _key(subject)

    def hold(self, entries: Sequence[Entry], holder: ExitStack, inside: str = "") -> Path:
        """A folder with these files, under `inside`. It stays until `holder` is closed."""
        copy = self._root / _key(entries)
        try:
            with suppress(FileNotFoundError):
                return holder.enter_context(_locked(copy, fcntl.LOCK_SH))
            self._download(entries, copy, inside, holder)
            return holder.enter_context(_locked(copy, fcntl.LOCK_SH))
        except OSError as error:
            raise StoreError(
                f"can't keep a copy in {self._root.parent}: {error.strerror}; see --cache-dir"
            ) from None

    def prune(self) -> None:
        """Deletes the copies that no process holds."""
        for copy in list(self._root.glob("*")):
            with suppress(OSError), _locked(copy, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(copy.rename(copy.with_suffix(".gone")))

    def _download(
        self, entries: Sequence[Entry], copy: Path, inside: str, holder: ExitStack
    ) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(".partial", dir=self._root))
        try:
            holder.enter_context(_locked(staging, fcntl.LOCK_SH))
            self._fill(staging / inside, entries)
            staging.chmod(0o755)
            try:
                staging.rename(copy)
            except OSError:
                if not copy.is_dir():  # else another process was quicker
                    raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _fill(self, folder: Path, entries: Sequence[Entry]) -> None:
        total, done, reported = sum(entry.size for entry in entries), 0, monotonic()
        largest = f"{self._store.address}/{max(entries, key=lambda entry: entry.size).path}"
        log.info("copying %.1f MiB, most of it %s", total / MIB, largest)
        for entry in entries:
            if not (target := (folder / entry.path).resolve()).is_relative_to(folder.resolve()):
                raise StartupError(f"the name {quoted(entry.path)} points outside the store")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                for chunk in self._store.read(entry):
                    done += file.write(chunk)
                    if monotonic() - reported > _REPORT_EVERY:
                        reported = monotonic()
                        log.info("copied %d%% of %.1f MiB", 100 * done / total, total / MIB)
                if file.tell() != entry.size:
                    raise StoreError(f"{entry.path} has {file.tell()} bytes, not {entry.size}")
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[Path]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        if not os.path.samestat(folder.stat(), os.fstat(descriptor)):  # it was pruned meanwhile
            raise FileNotFoundError
        yield folder
    finally:
        os.close(descriptor)


def _key(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
