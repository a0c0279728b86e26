"""Writes files so that a full disk or a crash leaves the earlier ones whole."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pixrelay.errors import StartupError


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
