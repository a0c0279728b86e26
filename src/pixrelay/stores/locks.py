"""Any number of locks between processes, each on one byte of one file.

They are POSIX byte-range locks, since NFS passes those to its server, while a lock on a folder
stays on one node. Such locks belong to the whole process, and closing any descriptor of the file
releases them all. So a process opens the file once, and counts its own holders.
"""

import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class _Opened:
    descriptor: int
    users: int = 0
    holders: Counter[int] = field(default_factory=Counter)


_opened: dict[tuple[int, int], _Opened] = {}  # by device and inode
_mutex = threading.RLock()


@dataclass(frozen=True)
class LockFile:
    path: Path

    @contextmanager
    def shared(self, key: int) -> Iterator[None]:
        with self._open() as file:
            with _mutex:
                fcntl.lockf(file.descriptor, fcntl.LOCK_SH, 1, key)
                file.holders[key] += 1
            try:
                yield
            finally:
                with _mutex:
                    file.holders[key] -= 1
                    if not file.holders[key]:
                        del file.holders[key]
                        fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, key)

    @contextmanager
    def exclusive(self, key: int) -> Iterator[bool]:
        """Yields False at once if anyone holds it. Other threads wait, so keep the block short."""
        with self._open() as file, _mutex:
            is_ours = key not in file.holders and _try_to_lock(file.descriptor, key)
            try:
                yield is_ours
            finally:
                if is_ours:
                    fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, key)

    @contextmanager
    def _open(self) -> Iterator[_Opened]:
        with _mutex:
            identity = None
            with suppress(FileNotFoundError):
                identity = _identity(self.path.stat())
            if identity is None or identity not in _opened:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
                _opened[identity := _identity(os.fstat(descriptor))] = _Opened(descriptor)
            (file := _opened[identity]).users += 1
        try:
            yield file
        finally:
            with _mutex:
                file.users -= 1
                if not file.users:
                    os.close(_opened.pop(identity).descriptor)


def _try_to_lock(descriptor: int, key: int) -> bool:
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
        return True
    return False


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
