"""The cache on disk, which several processes may share, also over NFS.

An entry is a file or folder named KIND-KEY. It is created atomically, by a rename, and never
changes. A process that uses an entry holds a lock on it, which ends with the process. To make room,
abandoned unfinished entries are deleted first, and then the least recently used. A held entry is
never deleted, even if it alone exceeds the limit. No other file in the folder is touched.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pixrelay.settings import MIB
from pixrelay.stores import old_entries
from pixrelay.stores.locks import LockFile

log = logging.getLogger(__name__)

Kind = Literal["copy", "conversion", "verdict"]

_FORMAT_VERSION = 1  # It is part of every key, so that entries of another format age out.
_ENTRY = re.compile(r"(copy|conversion|verdict)-(?P<key>[0-9a-f]{32})(\.\w+)*")
_SCRATCH = re.compile(r"scratch-(?P<key>[0-9a-f]{32})\.(?P<size>\d+)\.partial")
_BLOCK = 4096


class Holder(ExitStack):
    """Keeps entries from being deleted until it is closed. A child process gets an empty one."""

    def __reduce__(self) -> tuple[type["Holder"], tuple[()]]:
        return Holder, ()


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int  # in bytes

    def entry(self, kind: Kind, made_from: object, suffix: str = "") -> Path:
        """The entry's path, whether or not it exists."""
        key = hashlib.sha256(ascii((_FORMAT_VERSION, kind, made_from)).encode()).hexdigest()[:32]
        return self.folder / f"{kind}-{key}{suffix}"

    def hold(self, entry: Path, holder: ExitStack) -> None:
        """Call it before looking for the entry. A read-only cache needs no lock."""
        with suppress(OSError):
            holder.enter_context(self._locks.shared(_key_of(entry)))
        _mark_used(entry)
        holder.callback(_mark_used, entry)

    @contextmanager
    def adding(self, entry: Path, size: int) -> Iterator[Path]:
        """Yields the path to write about `size` bytes to, which then becomes the held entry."""
        with self.scratch(size) as scratch:
            yield (draft := scratch / "entry")
            is_larger = _size_of(draft) > size + MIB
            try:
                draft.rename(entry)
            except OSError:
                if not entry.exists():  # else another process was quicker
                    raise
        if is_larger:
            self._make_room()

    @contextmanager
    def scratch(self, size: int) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. Raises OSError if the disk has none."""
        path = _scratch_in(self.folder, size)
        with self._locks.shared(_key_of(path)):
            try:
                with suppress(OSError):  # A full disk has no room even for this.
                    path.mkdir()  # From now on, other processes count its size too.
                self._make_room(0 if path.exists() else size)
                path.mkdir(exist_ok=True)
                yield path
            finally:
                shutil.rmtree(path, ignore_errors=True)

    @property
    def _locks(self) -> LockFile:
        return LockFile(self.folder / ".pixrelay-locks")

    def _make_room(self, wanted: int = 0) -> None:
        """Evicts until `wanted` bytes fit, beside what other writers have reserved."""
        names = os.listdir(self.folder)  # noqa: PTH208  A Path for each of thousands is slow.
        taken = 0
        for match in filter(None, map(_SCRATCH.fullmatch, names)):
            if not self._delete(path := self.folder / match[0]):
                taken += (written := _size_of(path))
                wanted += max(0, int(match["size"]) - written)
        entries = *filter(_ENTRY.fullmatch, names), *old_entries.find(self.folder, names)
        sizes = {name: _size_of_entry(str(self.folder), name) for name in entries}
        excess = taken + sum(sizes.values()) + wanted - self.limit
        lack = wanted - (free := shutil.disk_usage(self.folder).free)
        if max(excess, lack) <= 0:
            return
        idle = [name for name in sizes if self._is_idle(self.folder / name)]
        if lack > (spare := sum(sizes[name] for name in idle)):
            room = (
                f"{wanted / MIB:.1f} MiB are needed, and {(free + spare) / MIB:.1f} are available"
            )
            raise OSError(errno.ENOSPC, f"its disk is full: {room}")
        for name in sorted(idle, key=lambda name: _last_use(self.folder / name)):
            if max(excess, lack) > 0 and self._delete(self.folder / name):
                log.info("deleted %s from the cache, to make room", name)
                excess, lack = excess - sizes[name], lack - sizes[name]
        if excess > 0:
            log.warning("the models in use exceed --cache-limit by %.1f MiB", excess / MIB)

    def _exclusive(self, path: Path) -> AbstractContextManager[bool]:
        if _ENTRY.fullmatch(path.name) or _SCRATCH.fullmatch(path.name):
            return self._locks.exclusive(_key_of(path))
        return old_entries.exclusive(path)

    def _is_idle(self, path: Path) -> bool:
        with self._exclusive(path) as is_idle:
            return is_idle

    def _delete(self, path: Path) -> bool:
        """Returns False if it is held. It is renamed first, so a crash leaves no half entry."""
        with self._exclusive(path) as is_idle:
            try:
                if not is_idle:
                    return False
                if path.is_dir():
                    path = path.rename(_scratch_in(self.folder, 0))
                else:
                    path.unlink()
            except OSError as error:
                return isinstance(error, FileNotFoundError)
        shutil.rmtree(path, ignore_errors=True)
        return True


def discard(entry: Path) -> None:
    """Moves a damaged or outdated entry aside. Its files stay while its key is held."""
    with suppress(OSError):
        entry.rename(f"{entry}.{os.urandom(4).hex()}")


def _scratch_in(folder: Path, size: int) -> Path:
    return folder / f"scratch-{os.urandom(16).hex()}.{size}.partial"


def _key_of(path: Path) -> int:
    """The entry's offset in the lock file, which is the first 60 bits of its key."""
    return int(path.name.partition("-")[2][:15], 16)


def _mark_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


def _last_use(entry: Path) -> int:
    with suppress(OSError):
        return entry.stat().st_mtime_ns
    return 0


@lru_cache(1 << 14)
def _size_of_entry(folder: str, name: str) -> int:
    return _size_of(Path(folder, name))


def _size_of(path: Path) -> int:
    """As a disk counts it, in whole blocks."""
    size = 0
    with suppress(OSError):
        for each in (path, *path.rglob("*")):
            size += -(-each.lstat().st_size // _BLOCK) * _BLOCK
    return size
