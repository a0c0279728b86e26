"""What a follower has learnt about its model's builds. It is kept when the model is evicted."""

import logging
from collections.abc import Iterable

from pixrelay.model.info import ModelInfo
from pixrelay_predictor.registry.builder import Built
from pixrelay_predictor.registry.faults import Fault
from pixrelay_predictor.registry.policy import Build, Plan, Traits
from pixrelay_predictor.registry.versions import Description
from pixrelay_predictor.registry.wanted import Source

log = logging.getLogger(__name__)


class Records:
    def __init__(self, name: str) -> None:
        self._name = name
        self.sources: dict[Build, Source] = {}
        self.infos: dict[Build, ModelInfo] = {}
        self.traits: dict[Build, Traits | None] = {}
        self.verified: set[Build] = set()  # these have been in memory
        self.faults: dict[Build, Fault] = {}
        self.failed: set[Build] = set()  # those with a fault that isn't due for another try

    def note_built(self, build: Build, built: Built) -> None:
        self.faults.pop(build, None)
        self.infos[build], self.traits[build] = built.info, built.traits
        if built.loaded:
            self.verified.add(build)

    def note_failure(self, build: Build, error: Exception) -> None:
        self.faults[build] = Fault.after(self.faults.get(build), error, self._name)
        self.failed.add(build)

    def note_unexamined(self, build: Build, why: object) -> None:
        version = f"{self._name}/{build.version}"
        log.warning("%s can't be compared with later versions: %s", version, why)
        self.traits[build] = None

    def allow_due_retries(self) -> bool:
        """Lets failed builds whose backoff has passed be tried again. Returns whether any were."""
        due = {b for b in self.failed if b not in self.faults or self.faults[b].is_due}
        self.failed -= due
        return bool(due)

    def forget(self, builds: Iterable[Build]) -> None:
        for build in builds:
            self.verified.discard(build)
            for known in (self.sources, self.infos, self.traits, self.faults):
                known.pop(build, None)

    def described(self, plan: Plan) -> Description:
        return Description({v: self.infos[b] for v, b in plan.builds.items()}, {**plan.traffic})
