"""What a follower has learnt about its model's revisions. It is kept when the model is evicted."""

import logging
from collections.abc import Iterable

from pixrelay.model.info import ModelInfo
from pixrelay_predictor.registry.faults import Fault
from pixrelay_predictor.registry.policy import Capabilities, Plan, Revision
from pixrelay_predictor.registry.version_loader import JobResult
from pixrelay_predictor.registry.versions import ModelMetadata
from pixrelay_predictor.registry.wanted import Source

log = logging.getLogger(__name__)


class Records:
    def __init__(self, name: str) -> None:
        self._name = name
        self.sources: dict[Revision, Source] = {}
        self.infos: dict[Revision, ModelInfo] = {}
        self.capabilities: dict[Revision, Capabilities | None] = {}
        self.verified: set[Revision] = set()  # these have been in memory
        self.faults: dict[Revision, Fault] = {}
        self.failed: set[Revision] = set()  # those with a fault that isn't due for another try

    def note_result(self, revision: Revision, result: JobResult) -> None:
        self.faults.pop(revision, None)
        self.infos[revision], self.capabilities[revision] = result.info, result.capabilities
        if result.loaded:
            self.verified.add(revision)

    def note_failure(self, revision: Revision, error: Exception) -> None:
        self.faults[revision] = Fault.after(self.faults.get(revision), error, self._name)
        self.failed.add(revision)

    def note_unexamined(self, revision: Revision, why: object) -> None:
        version = f"{self._name}/{revision.version}"
        log.warning("%s can't be compared with later versions: %s", version, why)
        self.capabilities[revision] = None

    def allow_due_retries(self) -> bool:
        """Allows a retry of each revision whose backoff has passed. Returns whether any has."""
        due = {r for r in self.failed if r not in self.faults or self.faults[r].is_due}
        self.failed -= due
        return bool(due)

    def forget(self, revisions: Iterable[Revision]) -> None:
        for revision in revisions:
            self.verified.discard(revision)
            for known in (self.sources, self.infos, self.capabilities, self.faults):
                known.pop(revision, None)

    def described(self, plan: Plan) -> ModelMetadata:
        return ModelMetadata(
            {v: self.infos[r] for v, r in plan.revisions.items()}, {**plan.traffic}
        )
