"""Downloads a repository's version, waits for memory, and loads it. Each attempt is a `Job`."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pixrelay.errors import StartupError, first_line
from pixrelay.model.info import ModelInfo
from pixrelay.process.metrics import model_label
from pixrelay.process.threads import in_daemon_thread
from pixrelay.process.user_code import forget_code_in
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.loading.memory import Footprint, estimate
from pixrelay_predictor.loading.model_memory import TooLargeError
from pixrelay_predictor.loading.specs import pipeline_spec
from pixrelay_predictor.loading.version_specs import version_spec
from pixrelay_predictor.registry import metrics
from pixrelay_predictor.registry.capabilities import capabilities_of
from pixrelay_predictor.registry.load_admission import LoadAdmission
from pixrelay_predictor.registry.opener import Opener, PipelineError
from pixrelay_predictor.registry.policy import Capabilities
from pixrelay_predictor.registry.versions import LoadedVersion
from pixrelay_predictor.registry.wanted import Source
from pixrelay_predictor.spec import ModelSpec, PipelineSpec
from pixrelay_predictor.storage.copies import Copies

log = logging.getLogger(__name__)

# Each kind of work has its own queue, so a rollback never waits behind a download or conversion.
_DOWNLOADS_AT_ONCE, _CONVERSIONS_AT_ONCE, _COMPILES_AT_ONCE = 16, 3, 4
_LONGEST_TURN = 30.0  # seconds; a model's own code may hang, and its thread can't be stopped


class UnwantedError(Exception):
    """Nobody is waiting for the job any more."""


@dataclass(eq=False)
class Job:
    source: Source
    compiles: bool  # if not, it only learns the metadata
    is_examination: bool  # the version is only compared with a later one, and needn't fit in memory
    is_converted: bool  # this process has converted it before
    is_reload: bool  # this process has loaded it before
    patience: float  # seconds for which a store that is down is retried
    is_awaited: Callable[[], bool]
    dropped: threading.Event = field(default_factory=threading.Event)
    is_slow: bool = False

    def check_wanted(self) -> None:
        """Called between steps, since a thread that is loading can't be interrupted."""
        if self.dropped.is_set() or not self.is_awaited():
            raise UnwantedError


class JobResult(NamedTuple):
    info: ModelInfo
    capabilities: Capabilities
    loaded: LoadedVersion | None


class VersionLoader:
    def __init__(
        self,
        settings: PredictorSettings,
        copies: Copies,
        opener: Opener,
        admission: LoadAdmission,
        run_pipeline_job: Callable[[PipelineSpec, Job], Awaitable[JobResult]],
    ) -> None:
        self._run_pipeline_job = run_pipeline_job
        self._settings, self._copies, self._opener = settings, copies, opener
        self._admission = admission
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._conversions = asyncio.Semaphore(_CONVERSIONS_AT_ONCE)
        self._compiles = asyncio.Semaphore(_COMPILES_AT_ONCE)
        self._descriptions = asyncio.Semaphore(_COMPILES_AT_ONCE)
        self._versions_by_copy: Counter[Path] = Counter()

    async def run_job(self, job: Job) -> JobResult:
        """Raises StartupError or UnwantedError."""
        if not job.source.files:  # a pipeline of --config
            pipeline = pipeline_spec(job.source.name, self._settings)
            assert pipeline
            return await self._run_pipeline_job(pipeline, job)
        async with AsyncExitStack() as held:
            files = held.enter_context(ExitStack())
            copy = await self._copy(job, files)
            if any(file.path.endswith(".py") for file in job.source.files):
                held.enter_context(self._using_code_in(copy))
            with _without_path(copy):
                spec = await in_daemon_thread(self._spec, job, copy, files)
                if isinstance(spec, PipelineSpec):
                    result = await self._run_pipeline_job(spec, job)
                else:
                    result = await self._run_model_job(job, spec, held)
            if result.loaded:
                result.loaded.held.push_async_exit(held.pop_all())
            return result

    async def _run_model_job(self, job: Job, spec: ModelSpec, held: AsyncExitStack) -> JobResult:
        need = await in_daemon_thread(estimate, spec)
        loaded = await self._load(job, spec, need, held) if job.compiles else None
        info = loaded.servable.info if loaded else await self._describe(job, spec, need)
        return JobResult(info, capabilities_of(info, spec), loaded)

    async def _copy(self, job: Job, files: ExitStack) -> Path:
        entries, patience = job.source.files, job.patience
        hold = partial(self._copies.hold, entries, files, patience=patience, cancelled=job.dropped)
        async with nullcontext() if self._copies.has(entries) else self._downloads:
            job.check_wanted()
            return await in_daemon_thread(hold)

    def _spec(self, job: Job, copy: Path, files: ExitStack) -> ModelSpec | PipelineSpec:
        source = job.source
        spec = version_spec(copy, source.name, source.version, source.config, self._settings)
        if isinstance(spec, ModelSpec):
            spec = self._opener.completed(replace(spec, is_reload=job.is_reload))
            files.enter_context(spec.held)
        return spec

    async def _describe(self, job: Job, spec: ModelSpec, need: Footprint) -> ModelInfo:
        if not job.is_examination:
            self._admission.check(spec.name, need)
        # Without a conversion, only weights that are read into RAM count, such as an ONNX file's.
        read = need.kept - need.copy
        briefly = replace(need, kept=0) if need.needs_conversion else Footprint(0, read, read)
        admitted = partial(self._admission.admitted, spec.name, briefly, None, job.check_wanted)
        async with (
            self._conversions if need.needs_conversion else nullcontext(),
            admitted() if briefly.peak else nullcontext(),
            nullcontext() if need.needs_conversion else _turn_at(self._descriptions),
        ):
            job.check_wanted()
            return await self._opener.describe(spec, briefly)

    async def _load(
        self, job: Job, spec: ModelSpec, need: Footprint, held: AsyncExitStack
    ) -> LoadedVersion:
        converts = need.needs_conversion and not job.is_converted
        async with (
            self._conversions if converts else nullcontext(),
            self._admission.admitted(spec.name, need, held, job.check_wanted),
            nullcontext() if converts else _turn_at(self._compiles),  # only once there is room
        ):
            job.check_wanted()
            level = logging.DEBUG if job.is_reload else logging.INFO
            log.log(level, "loading version %s of %s", spec.version, spec.name)
            loaded = await self._opener.load(spec, need)
        metrics.LOADS.labels(model_label(spec.name)).inc()
        return loaded

    @contextmanager
    def _using_code_in(self, copy: Path) -> Iterator[None]:
        """Unloads a copy's Python modules when its last user closes.

        After a change of the config alone, the old and the new LoadedVersion share a copy.
        """
        self._versions_by_copy[copy] += 1
        try:
            yield
        finally:
            self._versions_by_copy -= Counter([copy])
            if copy not in self._versions_by_copy:
                forget_code_in(copy)


@asynccontextmanager
async def _turn_at(queue: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds the semaphore for at most `_LONGEST_TURN`, so that a hung load can't block others."""
    await queue.acquire()
    with ExitStack() as turn:
        turn.callback(queue.release)
        turn.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN, turn.close).cancel)
        yield


@contextmanager
def _without_path(copy: Path) -> Iterator[None]:
    """Any failure becomes a StartupError that names files as they lie in the repository."""
    try:
        yield
    except UnwantedError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        cause = cause.replace(f"{copy}/", "")
        kind = type(error) if isinstance(error, TooLargeError | PipelineError) else StartupError
        raise kind(cause) from None
