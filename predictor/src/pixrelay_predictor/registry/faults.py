"""Records a model's failures, decides when to retry them, and reports them."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Self

from pixrelay.errors import StartupError, first_line, redact
from pixrelay.process.metrics import model_label
from pixrelay.protocol.repository import LOADING, READY, UNAVAILABLE, UNLOADED, Index
from pixrelay.stores import StoreError
from pixrelay_predictor.loading.model_memory import TooLargeError
from pixrelay_predictor.registry import metrics
from pixrelay_predictor.registry.opener import PipelineError
from pixrelay_predictor.registry.policy import Rest, Revision

log = logging.getLogger(__name__)

WHOLE_MODEL = ""  # in place of a version
_URL_OR_PATH = re.compile(r"\b\w+://\S+|(?<![\w.)\]])/[^\s'\",]+")
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 120.0  # backoff after a store or memory error
_RETRY_BROKEN_AFTER = 600.0  # other errors may be transient too, such as in a model's own code


@dataclass(frozen=True)
class Fault:
    error: StartupError
    pause: float
    since: float

    @classmethod
    def after(cls, earlier: Self | None, error: Exception, model: str) -> Self:
        """Store and memory errors are counted in metrics, and retried with exponential backoff."""
        if isinstance(error, StoreError):
            metrics.STORE_ERRORS.inc()
        elif isinstance(error, TooLargeError):
            metrics.REFUSALS.labels(model_label(model)).inc()
        if not isinstance(error, StartupError):
            error = StartupError(first_line(error))
        pause = _RETRY_BROKEN_AFTER
        if isinstance(error, StoreError | TooLargeError):
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
        elif isinstance(error, PipelineError):  # its models may be on their way, and a try is cheap
            pause = _FIRST_PAUSE
        # Copy the error, since the original's traceback may keep a model in memory.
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

    def update(
        self, faults: Mapping[Revision, Fault], of_config: Fault | None, rest: Rest | None
    ) -> None:
        """`rest` is None while the policy is still working. Earlier problems are then kept."""
        problems = {revision.version: fault.error for revision, fault in faults.items()}
        if rest:
            problems |= {version: StartupError(why) for version, why in rest.held_back.items()}
            if rest.refusal:
                problems[WHOLE_MODEL] = StartupError(rest.refusal)
        else:
            problems = self.problems | problems
        if of_config:
            problems[WHOLE_MODEL] = of_config.error
        for version, error in problems.items():
            if str(self.problems.get(version)) != str(error):
                log.error("%s: %s", f"{self._name}/{version}".rstrip("/"), error)
        self.problems = problems
        metrics.FAULTS.labels(self._name).set(len(problems))

    def close(self) -> None:
        """Removes the metric's series, for a model that is gone."""
        self.update({}, None, Rest())
        metrics.FAULTS.remove(self._name)

    def index(
        self, listed: Iterable[str], serving: Collection[str], loading: Collection[str]
    ) -> Index:
        entries = []
        for version in sorted({*listed, *serving}, key=int) or [WHOLE_MODEL]:
            state = READY if version in serving else LOADING if version in loading else UNAVAILABLE
            error = self.problems.get(version) or self.problems.get(WHOLE_MODEL)
            reason = public_reason(error) if error else UNLOADED if state == UNAVAILABLE else ""
            entry = {"name": self._name, "version": version, "state": state, "reason": reason}
            entries.append({key: text for key, text in entry.items() if text})
        return entries


def public_reason(error: StartupError) -> str:
    """The error as callers may see it: without addresses, buckets or absolute paths."""
    if isinstance(error, StoreError):
        return "the repository could not be read or copied; the predictor's log has the cause"
    return redact(_URL_OR_PATH.sub("<hidden>", str(error)))
