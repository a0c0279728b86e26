"""Divides the part of the memory limit that is left for models.

Memory in use is measured as RSS, not added up from estimates, so one poor estimate doesn't spoil
the next decision.

A graph can be compiled in two ways. The lean engine is one compiled copy with no thread of its own,
and runs one batch at a time on one core. The full engine uses every core, and up to four times the
memory. A few models get the full engine while there is room, and fall back to the lean one before
another model is refused.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.process import cgroups, malloc
from pixrelay.process.cpus import cpu_count
from pixrelay.serving import account
from pixrelay.serving.budget import in_mib
from pixrelay.settings import ServerSettings
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.engines.elastic import Elastic
from pixrelay_predictor.loading import Opened, describe, memory, opened
from pixrelay_predictor.loading.memory import Footprint
from pixrelay_predictor.loading.subprocess import (
    MORE_MEMORY,
    TooLargeError,
    children_limited_to,
)
from pixrelay_predictor.spec import ModelSpec

__all__ = ["ModelMemory", "TooLargeError"]

log = logging.getLogger(__name__)

_MOST_FULL_ENGINES = 8  # each has a thread for every core, and a few more
_IDLE_SECONDS = 60  # after which a model gives its full engine up to a busy one


class _Graph(NamedTuple):
    """A model that can be compiled either lean or full."""

    source: Opened
    need: Footprint
    on_demand: bool
    measured: int = 0  # the bytes that its lean engine took


class ModelMemory:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._loading: list[Footprint] = []
        self._graphs: dict[Elastic, _Graph] = {}
        self._switching = threading.Lock()  # one model changes its engine at a time

    def lacking(self, need: Footprint) -> float:
        """The bytes that should be freed before this load; 0 if it fits."""
        return max(0, self._shortfall(need) - self._spare())

    @property
    def reserved_bytes(self) -> int:
        """For the loads and the full engines that are in progress."""
        return sum(each.peak for each in self._loading.copy())

    def check(self, name: str, need: Footprint, *, freeing: int = 0) -> None:
        """Raises TooLargeError if it wouldn't fit even with `freeing` more bytes free."""
        freeing += self._spare()
        for size, free in zip((need.kept, need.least_peak), self._free(), strict=True):
            if size > max(0, free + freeing):
                raise TooLargeError(
                    f"can't load {name}: it needs about {in_mib(size)} of memory, and "
                    f"{in_mib(max(0, free + freeing))} is left for models; {MORE_MEMORY}"
                )

    def give_way(self, name: str, need: Footprint) -> bool:
        """Drops one full engine if that might let this load fit, and says whether it did. Blocks.

        `check` assumes the least that dropping one frees, but it may free three times as much.
        """
        graphs = filter(None, map(self._graphs.get, full := self._can_shrink()))
        most = sum(memory.of_full_engine(graph.need).kept - graph.need.kept for graph in graphs)
        try:
            self.check(name, need, freeing=most - sum(full.values()))
        except TooLargeError:
            return False
        return self._shrink_idlest()

    def check_named(self, name: str, need: Footprint) -> None:
        """For a --model at start-up. Nothing serves yet, so only a hopeless load is refused."""
        used = account.rss_of_all() - self._spare()
        free = self._limit - used
        # The peak may briefly exceed --memory-limit, as long as it stays under the cgroup's limit.
        before_a_kill = (cgroups.memory_limit() or math.inf) - used
        for size, left in ((need.kept, free), (need.least_peak, before_a_kill)):
            if size > left:
                raise TooLargeError(
                    f"can't load {name}: it needs at least {in_mib(size)} of memory, and "
                    f"{in_mib(max(0, left))} is free; {MORE_MEMORY}"
                )
        if need.peak > free:
            doubt = "loading %s may take %s of memory, and %s is free; if it is killed, %s"
            log.warning(doubt, name, in_mib(need.peak), in_mib(free), MORE_MEMORY)

    @contextmanager
    def reserved(self, name: str, need: Footprint) -> Iterator[None]:
        """Keeps other loads out of the memory that this one needs. Raises TooLargeError."""
        self.check(name, need)
        with self._holding(need):
            yield

    def describe(self, spec: ModelSpec, need: Footprint) -> ModelInfo:
        """Blocks. It converts the model if need be, and keeps nothing of it."""
        with self._converting(spec, need):
            return describe(spec)

    def load(self, spec: ModelSpec, need: Footprint, *, on_demand: bool = False) -> LoadedModel:
        """Blocks. `on_demand` says that a request is waiting, and that many models may follow."""
        with self._converting(spec, need):
            _, free = self._free(but=need)
            source = opened(spec, spare=free - need.kept)
        # Estimate again: the converted files give a better figure than the original ones did.
        graph = _Graph(source, memory.estimate(spec) if need.needs_conversion else need, on_demand)
        is_elastic = source.artifact.has_lean_engine
        is_lean = is_elastic and not self._starts_full(graph, need)
        before = malloc.resident()
        with ExitStack() as held:
            if is_elastic and not is_lean:
                held.enter_context(self._holding(memory.of_full_engine(graph.need)))
            model, source = source.compiled(is_lean=is_lean)
            if spec.joins_other_models and account.left_for_loads(self._settings) < 0:
                model.engine.close()
                raise TooLargeError(f"can't load {spec.name}: it fills the memory; {MORE_MEMORY}")
            _tune(model, then=held.pop_all().close)
        if is_elastic:
            engine = Elastic(
                model.engine, is_lean=is_lean, when_busy=self._grow_soon, when_closed=self._forget
            )
            measured = malloc.resident() - before if is_lean else 0
            self._graphs[engine] = graph._replace(source=source, measured=measured)
            model = replace(model, engine=engine)
        return replace(model, start_tuning=lambda: None)

    @contextmanager
    def _converting(self, spec: ModelSpec, need: Footprint) -> Iterator[None]:
        """Drops full engines to make room, and stops a child process that outgrows the limit."""
        while self._shortfall(need, but=need) > 0 and self._shrink_idlest():
            pass
        try:
            with children_limited_to(self._limit if spec.joins_other_models else None):
                yield
        except TooLargeError as error:
            memory.remember_peak(spec, error.reached)
            raise

    def _shrink_idlest(self) -> bool:
        if not (full := self._can_shrink()):
            return False
        with self._switching:
            return self._switch(min(full, key=lambda each: each.last_used), is_lean=True)

    def _starts_full(self, graph: _Graph, need: Footprint) -> bool:
        if graph.on_demand or len(self._full_engines()) >= _MOST_FULL_ENGINES:
            return False
        if graph.source.spec.is_only_model:  # its speed comes first, unless two copies can't fit
            return graph.need.kept + graph.need.copy < self._limit - account.rss_of_all()
        return self._shortfall(memory.of_full_engine(graph.need), but=need) <= 0

    def _grow_soon(self, engine: Elastic) -> None:
        if not (graph := self._graphs.get(engine)):
            return
        need = memory.of_full_engine(graph.need, graph.measured)
        # With loads on demand, leave spare room, or the next load would undo this engine at once.
        to_leave = need.kept if graph.on_demand else 0
        if self._shortfall(need) + to_leave <= 0 and self._switching.acquire(blocking=False):
            # No daemon: a process that exits in the middle of a compilation crashes.
            threading.Thread(None, self._grow, "tune", (engine, need), daemon=False).start()

    def _grow(self, engine: Elastic, need: Footprint) -> None:
        try:
            if len(full := self._full_engines()) >= _MOST_FULL_ENGINES:
                idlest = min(full, key=lambda each: each.last_used)
                is_idle = monotonic() - idlest.last_used > _IDLE_SECONDS
                if not (is_idle and self._switch(idlest, is_lean=True)):
                    return
            with self._holding(need):
                self._switch(engine, is_lean=False)
        finally:
            self._switching.release()

    def _switch(self, engine: Elastic, *, is_lean: bool) -> bool:
        if not (graph := self._graphs.get(engine)) or engine.is_lean == is_lean:
            return True
        try:
            model, _ = graph.source.compiled(is_lean=is_lean)
        except StartupError as error:
            log.warning("%s keeps the engine that it has: %s", graph.source.spec.name, error)
            self._forget(engine)
            return False
        engine.switch_to(model.engine, is_lean=is_lean)
        log.info("%s now has its %s engine", model.info.name, "lean" if is_lean else "full")
        if tuning := model.start_tuning():
            tuning.join()
        malloc.trim()
        account.take_baseline()
        return True

    def _forget(self, engine: Elastic) -> None:
        self._graphs.pop(engine, None)

    def _full_engines(self) -> list[Elastic]:
        return [engine for engine in self._graphs.copy() if not engine.is_lean]

    def _can_shrink(self) -> dict[Elastic, int]:
        """The full engines that can go lean, and the least bytes that each would free.

        The lean engine is compiled before the full one is freed, so both must fit for a moment.
        """
        full = {e: graph.need for e, graph in self._graphs.copy().items() if not e.is_lean}
        if not full or cpu_count() == 1:  # on one core, a full engine is one copy too
            return {}
        free = self._limit - account.rss_of_all()
        return {engine: need.copy for engine, need in full.items() if need.peak < free}

    def _spare(self) -> int:
        return sum(self._can_shrink().values())

    @contextmanager
    def _holding(self, need: Footprint) -> Iterator[None]:
        self._loading.append(need)
        try:
            yield
        finally:
            self._loading.remove(need)

    @property
    def _limit(self) -> float:
        return account.memory_limit(self._settings)

    def _shortfall(self, need: Footprint, but: Footprint | None = None) -> float:
        """The bytes that are missing, not counting `but`, the caller's own reservation."""
        for_good, for_a_while = self._free(but)
        return max(need.kept - for_good if need.kept else -math.inf, need.peak - for_a_while)

    def _free(self, but: Footprint | None = None) -> tuple[float, float]:
        """The free bytes for what a model keeps, and for the temporary peak of a load."""
        if self._limit == math.inf:
            return math.inf, math.inf
        if but in (loading := self._loading.copy()):
            loading.remove(but)
        return (
            account.left_for_models(self._settings) - sum(each.kept for each in loading),
            account.left_for_loads(self._settings) - sum(each.peak for each in loading),
        )


def _tune(model: LoadedModel, then: Callable[[], None]) -> None:
    """Starts tuning. That compiles more copies, so RSS is measured again before `then` runs."""

    def after(tuning: threading.Thread) -> None:
        tuning.join()
        account.take_baseline()
        then()

    tuning = model.start_tuning()
    account.take_baseline()
    if tuning:
        threading.Thread(None, after, "tune", (tuning,), daemon=True).start()
    else:
        then()
