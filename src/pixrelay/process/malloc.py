"""Tunes glibc's allocator: quick with tensor-sized blocks, without hoarding what a burst freed."""

import asyncio
import ctypes
import mmap
from pathlib import Path

from pixrelay.settings import MIB

_LIBC = ctypes.CDLL(None)
_SLACK = 256 * MIB
_LOOK_EVERY = 1.0


def keep_tensors() -> None:
    """By default tensor-sized blocks are given back, and every request faults them in again."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 16 * MIB)
        mallopt(trim_threshold, 32 * MIB)


def trim() -> None:
    """Gives freed memory back. glibc alone has the call, and alone keeps it so long."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


async def trim_after_bursts() -> None:
    """Each thread's arena keeps its own peak, and their sum can pass a container's limit."""
    usual = _resident()
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        if _resident() > usual + _SLACK:
            await asyncio.to_thread(trim)


def _resident() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
