"""Files that change under a running service, as a mounted Secret's do."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from pixrelay.errors import StartupError

T = TypeVar("T")
log = logging.getLogger(__name__)

_READ_EVERY = 1.0


class Renewed(Generic[T]):
    """The latest result of `read`. If it raises StartupError later, the last good value stays."""

    def __init__(self, what: str, read: Callable[[], T]) -> None:
        self._what = what
        self._read = read
        self._value = read()
        self._read_at = monotonic()
        self._fault = ""

    def __call__(self) -> T:
        if (now := monotonic()) - self._read_at > _READ_EVERY:
            self._read_at = now
            self._read_again()
        return self._value

    def _read_again(self) -> None:
        try:
            value = self._read()
        except StartupError as error:
            if str(error) != self._fault:
                log.error("can't renew %s, so nothing changes: %s", self._what, error)
            self._fault = str(error)
            return
        if value != self._value:
            log.info("renewed %s", self._what)
        self._value, self._fault = value, ""
