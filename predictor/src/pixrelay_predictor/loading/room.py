"""The part of the memory limit that is left for models.

What is in use is measured, not added up from estimates, so one poor estimate doesn't spoil the
next decision.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

from pixrelay.errors import StartupError
from pixrelay.serving import account
from pixrelay.serving.budget import in_mib
from pixrelay.settings import ServerSettings
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.loading import load
from pixrelay_predictor.loading.memory import Footprint
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)

_ADVICE = "raise --memory-limit or the container's limit"


class TooLargeError(StartupError):
    """The model doesn't fit in memory now. It may, once others have gone."""


class Room:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._loading: list[Footprint] = []

    def lacking(self, need: Footprint) -> float:
        """The bytes that should be freed before this load; 0 if it fits."""
        for_good, for_a_while = self._free()
        return max(0, need.kept - for_good, need.peak - for_a_while)

    def check(self, name: str, need: Footprint, *, freeing: int = 0) -> None:
        """Raises TooLargeError if it wouldn't fit even with `freeing` more bytes free."""
        for size, free in zip((need.kept, need.least_peak), self._free(), strict=True):
            if size > free + freeing:
                raise TooLargeError(
                    f"can't load {name}: it needs about {in_mib(size)} of memory, and "
                    f"{in_mib(max(0, free + freeing))} is left for models; {_ADVICE}"
                )

    def check_named(self, name: str, need: Footprint) -> None:
        """For a model of --model, which can harm no other: only a hopeless one is refused."""
        free = self._limit - account.rss_of_all()
        if need.least_peak > free:
            raise TooLargeError(
                f"can't load {name}: it needs at least {in_mib(need.least_peak)} of memory, and "
                f"{in_mib(max(0, free))} is free; {_ADVICE}"
            )
        if need.peak > free:
            doubt = "loading %s may take %s of memory, and %s is free; if it is killed, %s"
            log.warning(doubt, name, in_mib(need.peak), in_mib(free), _ADVICE)

    @contextmanager
    def reserved(self, name: str, need: Footprint) -> Iterator[None]:
        """Keeps other loads out of the memory that this one needs. Raises TooLargeError."""
        self.check(name, need)
        self._loading.append(need)
        try:
            yield
        finally:
            self._loading.remove(need)

    def load(self, spec: ModelSpec, need: Footprint, *, on_demand: bool = False) -> LoadedModel:
        """Blocks. `on_demand` says that a request is waiting, and that many models may follow."""
        model = load(spec)
        account.take_baseline()
        return model

    @property
    def _limit(self) -> float:
        return account.memory_limit(self._settings)

    def _free(self) -> tuple[float, float]:
        """For what a model keeps, and for the peak of a load."""
        if self._limit == math.inf:
            return math.inf, math.inf
        loading = self._loading.copy()
        return (
            account.left_for_models(self._settings) - sum(each.kept for each in loading),
            account.left_for_loads(self._settings) - sum(each.peak for each in loading),
        )
