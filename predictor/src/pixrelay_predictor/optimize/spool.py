"""Keeps values in a temporary file, so that memory doesn't grow with the number of photos."""

import pickle
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pixrelay.errors import StartupError, first_line

T = TypeVar("T")


class Spool:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def keep(self, value: T) -> Callable[[], T]:
        """Writes the value, and returns a function that reads it back."""
        start = self._file.seek(self._end)
        try:
            pickle.dump(value, self._file)
            self._file.flush()
        except OSError as error:
            raise StartupError(
                f"can't write a temporary file ({first_line(error)}); see TMPDIR"
            ) from None
        self._end = self._file.tell()
        return partial(self._read, start)

    def _read(self, start: int) -> Any:
        self._file.seek(start)
        return pickle.load(self._file)
