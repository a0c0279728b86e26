"""What went wrong with a model, when it is tried again, and how it is told."""

import logging
import re
from dataclasses import dataclass
from time import monotonic
from typing import Self

from pixrelay.errors import StartupError, redact
from pixrelay.stores import StoreError
from pixrelay_predictor.loading.room import TooLargeError
from pixrelay_predictor.registry import metrics

log = logging.getLogger(__name__)

WHOLE_MODEL = ""  # in place of a version
_URL_OR_PATH = re.compile(r"\b\w+://\S+|(?<![\w.)\]])/[^\s'\",]+")
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 120.0  # after a fault that may pass by itself
_RETRY_BROKEN_AFTER = 600.0  # a model's own code may fail for a passing reason too


@dataclass(frozen=True)
class Fault:
    error: StartupError
    pause: float
    since: float

    @classmethod
    def after(cls, earlier: Self | None, error: StartupError) -> Self:
        """A fault of the store or of memory is retried soon, and then less and less often."""
        pause = _RETRY_BROKEN_AFTER
        if isinstance(error, StoreError | TooLargeError):
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
        # A new error, since the frames of the one that was raised may hold a model.
        return cls(type(error)(str(error)), pause, monotonic())

    @property
    def is_due(self) -> bool:
        return monotonic() > self.since + self.pause


class Report:
    """One model's problems, by version. Each is logged when it begins."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.problems: dict[str, StartupError] = {}

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems.values()))

    def update(self, problems: dict[str, StartupError]) -> None:
        for version, error in problems.items():
            if str(self.problems.get(version)) != str(error):
                log.error("%s: %s", f"{self._name}/{version}".rstrip("/"), error)
        self.problems = problems
        metrics.FAULTS.labels(self._name).set(len(problems))

    def close(self) -> None:
        """A model that has gone leaves no series behind."""
        self.update({})
        metrics.FAULTS.remove(self._name)

    def public_reason(self, version: str) -> str:
        error = self.problems.get(version) or self.problems.get(WHOLE_MODEL)
        return public_reason(error) if error else ""


def public_reason(error: StartupError) -> str:
    """The error as callers may see it: without addresses, buckets or absolute paths."""
    if isinstance(error, StoreError):
        return "the repository could not be read or copied; the predictor's log has the cause"
    return redact(_URL_OR_PATH.sub("<hidden>", str(error)))
