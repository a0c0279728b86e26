"""A follower keeps one model in step with the repository, by carrying out the policy's steps.

Its state changes only on the event loop, and `_advance` never awaits, so it needs no lock. What
takes time runs as a task, which calls `_advance` again when it ends. Each model has its own
follower, so none waits for another.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from pixrelay.process.threads import in_daemon_thread
from pixrelay.protocol.repository import Index
from pixrelay.stores import Entry, StoreError
from pixrelay_predictor.registry import policy
from pixrelay_predictor.registry.faults import Fault, Report
from pixrelay_predictor.registry.load_admission import Demand
from pixrelay_predictor.registry.policy import Plan, Rest, Revision, Wanted
from pixrelay_predictor.registry.records import Records
from pixrelay_predictor.registry.version_loader import Job, JobResult, UnwantedError
from pixrelay_predictor.registry.versions import LoadedVersion, ModelMetadata, Versions
from pixrelay_predictor.registry.wanted import ConfigReader, Folder

log = logging.getLogger(__name__)

_SLOW_AFTER = 5.0  # seconds, after which a load no longer holds up the model's other versions
_EXAMINE_FOR = 60.0  # seconds to examine an older version; then the new one serves without it
_WAIT_FOR_DRAIN = 1.0


class Host(Protocol):
    """What a follower needs of its registry."""

    @property
    def patience(self) -> float:
        """The seconds for which a download is retried."""

    def read(self, file: Entry) -> bytes: ...

    async def run_job(self, job: Job) -> JobResult: ...

    def publish(self, name: str, versions: Versions | None) -> None: ...

    def tidy(self, name: str) -> None:
        """Called once versions have come or gone."""

    def in_background(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]: ...


class Follower:
    def __init__(self, name: str, host: Host, *, is_on_demand: bool) -> None:
        """An on-demand model starts asleep: it has metadata, but isn't in memory until `wake`."""
        self.name, self._host = name, host
        self._is_on_demand = is_on_demand
        self.is_awake = not is_on_demand
        self.demand = Demand()
        self.report = Report(name)
        self.metadata: ModelMetadata | None = None
        self._waiters = 0
        self._changed = asyncio.Event()
        # What the repository says.
        self._reader = ConfigReader(name, host.read)
        self._folder: Folder | None = None  # the listing that gave `_wanted` or `_config_fault`
        self._reading: asyncio.Task[None] | None = None
        self._wanted: Wanted | None = None
        self._config_fault: Fault | None = None
        # What has been done about it.
        self._plan: Plan | None = None
        self._served: Plan | None = None  # the last plan that was in memory
        self._rest: Rest | None = None  # None while there is a step to wait for
        self._jobs: dict[Revision, Job] = {}
        self._open: dict[Revision, LoadedVersion] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._known = Records(name)
        self._serving: Versions | None = None

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    @property
    def is_idle(self) -> bool:
        """In memory, with no request that uses it or waits for it."""
        is_leased = any(each.leases for each in self._open.values())
        return bool(self._open) and not (is_leased or self._waiters)

    @property
    def is_at_rest(self) -> bool:
        """The policy has no step to take for now."""
        return not self._reading and self._rest is not None

    @property
    def is_done(self) -> bool:
        """At rest, and not waiting for an upload or a slow load to end."""
        return not (self._reading or self._rest is None or self._rest.is_waiting)

    @property
    def is_active(self) -> bool:
        return self.is_awake or bool(self._waiters)

    @property
    def is_broken(self) -> bool:
        """Whether a request would be refused without another try."""
        faults = [*self._known.faults.values(), *filter(None, [self._config_fault])]
        return self.is_done and not self._plan and not any(fault.is_due for fault in faults)

    async def expected_versions(self) -> Collection[str]:
        """The versions that should be servable, as far as is known without downloading a model."""
        await self.until(lambda: not self._reading)
        loaded, faults = self._loaded(self._open), policy.Faults(self._known.failed)
        plan = self._wanted and policy.expected_plan(self._wanted, loaded, faults)
        return plan.revisions if plan else ()

    def follow(self, folder: Folder, *, is_explicit: bool = False) -> None:
        """Acts on a listing, and retries the faults that are due."""
        if is_explicit:
            self._folder, self._config_fault = None, None
            self._known.faults.clear()
        due, fault = self._known.allow_due_retries(), self._config_fault
        if self._reader.is_changing(folder):
            if not self._wanted:
                self._folder, self._rest = None, Rest(is_waiting=True)
        elif not self._reading and (folder != self._folder or (fault and fault.is_due)):
            self._reading = self._host.in_background(self._read(folder, is_explicit))
        if not self._reading and (due or self._rest is None):
            self._advance()

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = True
            self._advance()

    async def evict(self) -> None:
        self._sleep()
        await self.drained()

    def close(self) -> None:
        """Unloads the model and forgets its history. A closed follower is never reused."""
        if self._reading:
            self._reading.cancel()
        self._wanted = self._plan = self._served = self.metadata = self._reading = None
        self._sleep()
        self._forget_all_but(())
        self._rest = Rest()
        self.report.close()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """While this is held, the model isn't evicted, and its loads aren't abandoned."""
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def drained(self) -> None:
        """Waits for the unloaded versions to finish their in-flight requests."""
        if self._closing:
            await asyncio.wait(self._closing)

    def index(self, versions: Iterable[str]) -> Index:
        serving = self._serving.loaded if self._serving else {}
        return self.report.index(versions, serving, {revision.version for revision in self._jobs})

    async def _read(self, folder: Folder, is_explicit: bool) -> None:
        try:
            wanted, sources = await in_daemon_thread(self._reader.wanted, folder, is_explicit)
        except Exception as error:
            self._config_fault = Fault.after(self._config_fault, error, self.name)
            if is_explicit:
                self._wanted = None
        else:
            self._wanted, self._config_fault = wanted, None
            self._known.sources |= sources
            self._forget_all_but(sources)
        self._folder, self._reading = folder, None
        self._advance()

    def _forget_all_but(self, listed: Iterable[Revision]) -> None:
        planned = (
            r for plan in (self._plan, self._served) if plan for r in plan.revisions.values()
        )
        self._known.forget(gone := self._known.sources.keys() - {*listed, *planned, *self._open})
        for revision in gone & self._jobs.keys():
            self._jobs.pop(revision).dropped.set()

    def _advance(self) -> None:
        if self._wanted:
            self._rest = self._take_steps(self._wanted)
        elif self._folder:  # its configs have a fault
            self._rest = Rest()
        self._publish()
        if self._is_on_demand and self.is_done and not self._open:
            self.is_awake = False
        self.report.update(self._known.faults, self._config_fault, self._rest)
        self._notify()

    def _loaded(self, ready: Collection[Revision]) -> policy.Loaded:
        return policy.Loaded(self._plan, ready, self._known.capabilities)

    def _take_steps(self, wanted: Wanted) -> Rest | None:
        slow = {revision for revision, job in self._jobs.items() if job.is_slow}
        faults = policy.Faults(self._known.failed, slow)
        # While the model sleeps, a revision is ready once it has been described.
        ready = {*self._open} if self.is_awake else self._known.infos.keys() - self._known.failed
        while True:
            step = policy.next_step(wanted, self._loaded(ready), faults)
            match step:
                case policy.Load(revision) | policy.Examine(revision):
                    if revision not in self._jobs:
                        self._start(revision, is_examination=isinstance(step, policy.Examine))
                    return None
                case policy.Serve(plan):
                    self._adopt(plan)
                    self._log_shares(plan, wanted)
                case policy.Unload(revision):
                    ready.remove(revision)
                    if loaded := self._open.pop(revision, None):
                        self._retire(loaded)
                case Rest():
                    return step

    def _adopt(self, plan: Plan | None) -> None:
        self._plan, self.metadata = plan, self._known.described(plan) if plan else None

    def _log_shares(self, plan: Plan, wanted: Wanted) -> None:
        log.info("%s: %s", self.name, self.metadata)
        for version, share in wanted.traffic.items():
            if share and version not in plan.traffic:
                why = (
                    "an embedder's traffic is never split, so " if version in plan.revisions else ""
                )
                main = plan.main.version
                log.warning("%s/%s: %sits share goes to version %s", self.name, version, why, main)

    def _publish(self) -> None:
        revisions, serving = self._plan.revisions if self._plan else {}, None
        if self.metadata and all(revision in self._open for revision in revisions.values()):
            serving = Versions(self.metadata, {v: self._open[r] for v, r in revisions.items()})
            self._served = self._plan
        if serving != (before := self._serving):
            self._serving = serving
            self._host.publish(self.name, serving)
            if serving and len(serving.loaded) > (len(before.loaded) if before else 0):
                self._host.tidy(self.name)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _start(self, revision: Revision, *, is_examination: bool) -> None:
        self._jobs[revision] = job = Job(
            self._known.sources[revision],
            compiles=self.is_awake and not is_examination,
            is_examination=is_examination,
            is_converted=revision in self._known.infos,
            is_reload=revision in self._known.verified,
            patience=self._host.patience,
            is_awaited=self._is_awaited,
        )
        self._host.in_background(self._run(revision, job))

    def _is_awaited(self) -> bool:
        return bool(not self._is_on_demand or self._waiters or self._open)

    async def _run(self, revision: Revision, job: Job) -> None:
        call_later = asyncio.get_running_loop().call_later
        if job.is_examination:
            timer = call_later(_EXAMINE_FOR, self._give_up_examining, revision, job)
        else:
            timer = call_later(_SLOW_AFTER, self._note_slow, job)
        outcome: JobResult | Exception
        try:
            job.check_wanted()
            if self._closing:  # this load may need their memory
                await asyncio.wait(self._closing, timeout=_WAIT_FOR_DRAIN)
            if not job.is_converted:
                await in_daemon_thread(self._reader.check_own_config, job.source)
            outcome = await self._host.run_job(job)
        except Exception as error:
            outcome = error
        finally:
            timer.cancel()
        if self._jobs.get(revision) is not job:  # it has been dropped meanwhile
            if isinstance(outcome, JobResult) and outcome.loaded:
                self._retire(outcome.loaded)
            return
        del self._jobs[revision]
        if isinstance(outcome, JobResult):
            self._note_result(revision, outcome)
        elif isinstance(outcome, UnwantedError):
            if not self._is_awaited():
                self._sleep()
                # Clear the policy's last findings, which may be about files that are gone.
                self.report.update(self._known.faults, self._config_fault, Rest())
                return
        elif job.is_examination:
            self._known.note_unexamined(revision, outcome)
        else:
            self._note_failure(revision, outcome)
        self._advance()

    def _give_up_examining(self, revision: Revision, job: Job) -> None:
        if self._jobs.get(revision) is job:
            self._jobs.pop(revision).dropped.set()
            self._known.note_unexamined(revision, "it takes too long")
            self._advance()

    def _note_slow(self, job: Job) -> None:
        if self._wanted and not self._wanted.is_explicit:
            job.is_slow = True
            self._advance()

    def _note_result(self, revision: Revision, result: JobResult) -> None:
        self._known.note_result(revision, result)
        if self._is_planned(revision):
            self._adopt(self._plan)  # with what the load has shown
        if result.loaded and self.is_awake:
            self._open[revision] = result.loaded
        elif result.loaded:
            self._retire(result.loaded)

    def _note_failure(self, revision: Revision, error: Exception) -> None:
        self._known.note_failure(revision, error)
        is_broken = revision not in self._known.verified and not isinstance(error, StoreError)
        if is_broken and self._is_planned(revision):  # it could be described, but not loaded
            self._adopt(self._served)

    def _is_planned(self, revision: Revision) -> bool:
        return self._plan is not None and revision in self._plan.revisions.values()

    def _sleep(self) -> None:
        self.is_awake, self._rest, self.demand.since_load = False, None, 0
        leaving, self._open = self._open, {}
        self._publish()
        for loaded in leaving.values():
            self._retire(loaded)
        self._notify()

    def _retire(self, loaded: LoadedVersion) -> None:
        self._closing.add(task := self._host.in_background(loaded.close()))
        task.add_done_callback(self._closing.discard)
        task.add_done_callback(lambda _: self._host.tidy(self.name))
