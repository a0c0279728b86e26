"""A cache key for values derived from a file's content, so that the file is read only once."""

from pathlib import Path

Stamp = tuple[int, ...]


def stamp_of(file: Path) -> Stamp:
    """It changes whenever the file does: a copy can keep a file's mtime, but not its ctime."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
