"""What release 0.2.0 left in a cache. It is never used, but it counts towards the limit."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_KEY = re.compile(r"[0-9a-f]{32}")
_COPY = re.compile(r"[0-9a-f]{32}(\.gone)?|tmp\w{8}\.partial")
_CONVERSION = {"pixrelay.json", "model.xml", "model.bin"}


def find(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Their paths from `folder`, whose own listing is `names`."""
    for name in filter(_KEY.fullmatch, names):
        if _names_in(folder / name) == _CONVERSION:
            yield name
    for store in filter(_KEY.fullmatch, _names_in(downloads := folder / "downloads")):
        for name in filter(_COPY.fullmatch, _names_in(downloads / store)):
            yield f"downloads/{store}/{name}"


@contextmanager
def exclusive(entry: Path) -> Iterator[bool]:
    """Yields False if a process of 0.2.0 holds it, as one may during a rollout."""
    with ExitStack() as stack:
        is_idle = False
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(entry, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_idle = True
        yield is_idle


def _names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return {path.name for path in folder.iterdir()}
    return set()
