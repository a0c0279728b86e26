"""Writes files so that a full disk or a crash leaves the earlier ones whole."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from pixrelay.errors import StartupError


def is_writable(file: Path) -> bool:
    may_replace = not file.exists() or (not file.is_dir() and os.access(file, os.W_OK))
    return may_replace and os.access(f"{file.parent}/", os.W_OK)


def unused_names(file: Path) -> Iterator[Path]:
    """Numbered names beside the file, for a result that must not replace it."""
    names = (file.with_suffix(f".{number}{file.suffix}") for number in count(1))
    return (name for name in names if not os.path.lexists(name))


def write_atomically(writers: Mapping[Path, Callable[[BinaryIO], object]]) -> None:
    """Writes each file under a temporary name, and renames them once all are complete."""
    written = {}
    try:
        for path, write in writers.items():
            target = path.resolve()  # A link stays a link.
            target.parent.mkdir(parents=True, exist_ok=True)
            written[target] = target.with_name(f".pixrelay-{os.urandom(8).hex()}")
            with written[target].open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, written[target])
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in written.items():
            temporary.replace(path)
    except OSError as error:
        raise StartupError(f"can't write {path}: {error.strerror or error}") from None
    finally:
        for temporary in written.values():
            with suppress(OSError):
                temporary.unlink()
