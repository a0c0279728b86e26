"""Tunes glibc's allocator: quick with tensor-sized blocks, without hoarding what a burst freed."""

import asyncio
import ctypes
import mmap
import sys
from pathlib import Path

from pixrelay.settings import MIB

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_SLACK = 256 * MIB
_LOOK_EVERY = 1.0


def keep_tensors() -> None:
    """By default tensor-sized blocks are given back, and every request faults them in again."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 16 * MIB)
        mallopt(trim_threshold, 32 * MIB)


async def trim_after_bursts() -> None:
    """Each thread's arena keeps its own peak, and their sum can pass a container's limit."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        usual = _resident()
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if _resident() > usual + _SLACK:
                await asyncio.to_thread(trim, 0)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
