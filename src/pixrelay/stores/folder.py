"""A folder on this machine, as a store."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pixrelay.settings import MIB
from pixrelay.stores import Entry, NoSuchFileError, Place, StoreError, StoreFullError, is_hidden

_Identity = tuple[int, int]
_LEADS_NOWHERE = errno.ENOENT, errno.ELOOP, errno.ENOTDIR  # it is being deleted, or is a bad link
_KINDS: dict[int | None, type[StoreError]] = {
    errno.ENOENT: NoSuchFileError,
    errno.ENOSPC: StoreFullError,
    errno.EDQUOT: StoreFullError,
}


class Folder(Place):
    """Symlinks are followed but never resolved: a path through /proc/PID/root has no real path."""

    def __init__(self, root: Path, *, is_private: bool = False) -> None:
        """If it `is_private`, only this user may read the files and folders that are created."""
        self._root = root.expanduser().absolute()
        self._mode = 0o700 if is_private else 0o777
        self.address = str(self._root)

    def entries(self) -> list[Entry]:
        return sorted(self.walk())

    def walk(self, patience: float = 0) -> Iterator[Entry]:
        with self.as_store_error("read"):
            yield from self._walk("", _folder_and_parents(self._root))

    def read(self, entry: Entry, start: int = 0) -> Iterator[bytes]:
        with self.as_store_error("read"), (self._root / entry.path).open("rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(8 * MIB), b"")
            if _entry(entry.path, os.fstat(file.fileno())) != entry:
                raise StoreError(f"{entry.path} changed while it was being read")

    def get(self, path: str, span: range | None = None) -> bytes:
        with self.as_store_error("read"), (self._root / path).open("rb") as file:
            return os.pread(file.fileno(), len(span), span.start) if span else file.read()

    def create(self, path: str, content: bytes) -> bool:
        target = self._root / path
        draft = target.with_name(f".pixrelay-{os.urandom(8).hex()}")
        with self.as_store_error("write"):
            self.make_folder(target.parent)
            try:
                with open(draft, "xb", opener=partial(os.open, mode=self._mode & 0o666)) as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                return _rename_unless_taken(draft, target)
            finally:
                draft.unlink(missing_ok=True)

    def make_folder(self, folder: Path) -> None:
        """Unlike `mkdir`, it gives the mode to the parents within the store too."""
        if folder != self._root and not folder.parent.is_dir():
            self.make_folder(folder.parent)
        folder.mkdir(self._mode, parents=True, exist_ok=True)

    def _walk(self, prefix: str, above: frozenset[_Identity]) -> Iterator[Entry]:
        with os.scandir(f"{self.address}/{prefix}") as listing:
            for found in listing:
                if is_hidden(found.name) or found.name == "lost+found":  # only root may read that
                    continue
                path = prefix + found.name
                # Unlike DirEntry's methods, these don't raise for a link that leads to itself.
                is_file = os.path.isfile(found) if found.is_symlink() else found.is_file()  # noqa: PTH113
                try:
                    if is_file:
                        yield _entry(path, found.stat())
                    elif os.path.isdir(found) and (own := _identity(found.stat())) not in above:  # noqa: PTH112
                        yield from self._walk(f"{path}/", above | {own})
                    else:  # Report a target that we can't read, such as a failed mount.
                        found.stat()
                except OSError as error:
                    if error.errno in _LEADS_NOWHERE:
                        continue
                    if is_file:
                        raise
                    yield Entry(f"{path}/", 0, "", fault=error.strerror or str(error))

    @contextmanager
    def as_store_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = _KINDS.get(error.errno, StoreError)
            raise kind(f"can't {verb} {error.filename or self._root}: {error.strerror}") from None


def _rename_unless_taken(draft: Path, target: Path) -> bool:
    try:
        os.link(draft, target)  # Unlike a rename, this never replaces a file.
    except OSError:  # Also where there are no links, as on SMB or a mounted bucket.
        if target.exists():
            return False
        draft.rename(target)
    return True


def _folder_and_parents(folder: Path) -> frozenset[_Identity]:
    """A link to any of these would lead back to the folder."""
    found = {_identity(folder.stat())}
    with suppress(OSError):
        while (parent := _identity((folder := folder / "..").stat())) not in found:
            found.add(parent)
    return frozenset(found)


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def _entry(path: str, status: os.stat_result) -> Entry:
    # `cp -p`, rsync and tar preserve a file's mtime, but they can't preserve its ctime.
    return Entry(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
