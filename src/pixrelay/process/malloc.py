"""Tunes glibc's allocator to reuse tensor-sized blocks, but not to hoard what a burst freed."""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path

from pixrelay.settings import MIB

_LIBC = ctypes.CDLL(None)
_STATM = Path("/proc/self/statm")
_is_exiting = False


def configure() -> None:
    """Call this before threads start, since each keeps the arena that it first used."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        # By default glibc unmaps tensor-sized blocks, so every request would page-fault them again.
        mallopt(mmap_threshold, 16 * MIB)
        mallopt(trim_threshold, 32 * MIB)
        # With an arena for each thread, what one thread has freed is of no use to the next. The
        # RSS would be the sum of their peaks, which no claim on the memory account explains.
        mallopt(arena_max, 1)


def trim() -> None:
    """Returns freed memory to the kernel. Only glibc has this call, and only glibc needs it."""
    if hasattr(_LIBC, "malloc_trim") and not _is_exiting:
        _LIBC.malloc_trim(0)


def stop_trimming() -> None:
    """Call this before closing the models at exit, where each trim would walk the heap in vain."""
    global _is_exiting
    _is_exiting = True


def resident() -> int:
    """The anonymous RSS in bytes, which leaves out reclaimable mapped files. 0 without /proc."""
    return 0 if (file := _statm()) is None else _anonymous(os.pread(file, 256, 0))


def resident_of(pid: int) -> int:
    """As `resident`, of another process. 0 if it has ended."""
    try:
        return _anonymous(Path(f"/proc/{pid}/statm").read_bytes())
    except OSError:
        return 0


def _anonymous(statm: bytes) -> int:
    _, pages, of_files, *_ = statm.split()
    return (int(pages) - int(of_files)) * mmap.PAGESIZE


@cache
def _statm() -> int | None:
    """Kept open, as there may be no descriptor left later."""
    return os.open(_STATM, os.O_RDONLY) if _STATM.exists() else None
