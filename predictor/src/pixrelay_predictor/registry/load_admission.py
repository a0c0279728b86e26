"""Admits each load to memory. Under `lazy`, it evicts idle models to make room.

A model is idle while no request uses it or waits for it, and the least recently used idle model is
evicted first. But a caller who scans through many models must not evict those that others keep
calling, so a model in steady demand is skipped. It is evicted only if all the others are in greater
demand, and only after a pause, which limits the rate of such evictions.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext
from itertools import pairwise
from time import monotonic
from typing import Protocol

from pixrelay.process.metrics import model_label
from pixrelay.process.threads import in_daemon_thread
from pixrelay_predictor.loading.memory import Footprint
from pixrelay_predictor.loading.model_memory import ModelMemory, TooLargeError
from pixrelay_predictor.registry import metrics

_LOOK_EVERY = 0.01  # while a load waits for room
_WAIT_FOR_PEAK = 2.0  # seconds; then a load starts if its lowest estimate fits
_PAUSE = 1.0  # before a model in steady demand is evicted
# Demand is steady after 5 requests within 10 s. It ends once the model has been idle for 3 times
# the longest gap between them, and for at least 0.1 s.
_STEADY_REQUESTS, _STEADY_WITHIN = 5, 10.0
_GAPS_OVERDUE, _LEAST_OVERDUE = 3, 0.1
_TIMES_AS_OFTEN = 3


class Demand:
    """The times of a model's last requests. They are kept when it is evicted."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=32)
        self.since_load = 0

    def note(self, now: float) -> None:
        self._times.append(now)
        self.since_load += 1

    @property
    def last(self) -> float:
        return self._times[-1] if self._times else -math.inf

    def rate(self, now: float) -> float:
        """Requests a second."""
        times = [time for time in self._times if now - time < _STEADY_WITHIN]
        is_cut_short = len(times) == self._times.maxlen
        return len(times) / (max(now - times[0], 1e-3) if is_cut_short else _STEADY_WITHIN)

    def is_steady(self, now: float, rival: "Demand") -> bool:
        """Whether the model is called regularly enough to expect another request soon.

        A model that has just been loaded must also be called far more often than the one that wants
        its room. Otherwise, models that are called in turn would each wait for a pause.
        """
        times = [*self._times][-_STEADY_REQUESTS:]
        if len(times) < _STEADY_REQUESTS or now - times[0] > _STEADY_WITHIN:
            return False
        gap = max(later - earlier for earlier, later in pairwise(times))
        if now - times[-1] > max(_GAPS_OVERDUE * gap, _LEAST_OVERDUE):
            return False
        is_established = self.since_load >= _STEADY_REQUESTS
        return is_established or self.rate(now) > _TIMES_AS_OFTEN * rival.rate(now)


class Tenant(Protocol):
    """A model that may be evicted."""

    demand: Demand

    @property
    def is_serving(self) -> bool: ...

    @property
    def is_idle(self) -> bool: ...

    async def evict(self) -> None: ...


def choose_victim(
    tenants: Mapping[str, Tenant], newcomer: Demand, now: float, waited: float
) -> str | None:
    """`tenants` are all the models in memory that could make room, now or later."""
    demands = {name: tenant.demand for name, tenant in tenants.items()}
    rates = {n: d.rate(now) if d.is_steady(now, newcomer) else 0 for n, d in demands.items()}
    idle = [name for name, tenant in tenants.items() if tenant.is_idle]
    victim = min(idle, key=lambda name: (rates[name], demands[name].last), default=None)
    if victim and rates[victim] and (waited < _PAUSE or rates[victim] > min(rates.values())):
        return None
    return victim


class LoadAdmission:
    def __init__(
        self, memory: ModelMemory, tenant: Callable[[str], Tenant | None], most_models: int | None
    ) -> None:
        """`tenant` gives a model by its name, or None if it is never evicted."""
        self._memory, self._tenant = memory, tenant
        self._most_models = most_models or math.inf
        self._kept: dict[str, list[int]] = {}  # the bytes of each version, from load to close
        self._conversions: list[Footprint] = []  # in progress, or making room
        # First come, first served, or a later load would take the room that an earlier one freed.
        self._queue = asyncio.Lock()

    def check(self, name: str, need: Footprint) -> None:
        """Raises TooLargeError for what no eviction could make room for."""
        self._check(name, need, self._tenants_beside(name))

    @asynccontextmanager
    async def admitted(
        self, name: str, need: Footprint, held: AsyncExitStack | None, on_wait: Callable[[], None]
    ) -> AsyncIterator[None]:
        """Reserves memory during a load. The version counts as loaded until `held` is closed.

        Without `held`, the model is only converted. `on_wait` may raise, to give up waiting.
        """
        # A model that is already loaded skips the queue, whose head may be waiting to evict it.
        queues = bool(self._tenant(name)) and name not in self._kept
        with ExitStack() as loading:
            if need.needs_conversion:
                # Wait for other conversions outside the queue. Inside it, this load would evict
                # models meanwhile, and block their quick reloads.
                while queues and self._conversions and self._memory.lacking(need):
                    on_wait()
                    await asyncio.sleep(_LOOK_EVERY)
                self._conversions.append(need)
                loading.callback(self._conversions.remove, need)
            async with self._queue if queues else nullcontext():
                await self._make_room(name, need, on_wait, stays=held is not None)
                loading.enter_context(self._memory.reserved(name, need))
            if held is not None:
                self._kept.setdefault(name, []).append(need.kept)
                held.callback(self._leave, name, need.kept)
                metrics.LOADED.set(len(self._kept))
            yield

    async def _make_room(
        self, name: str, need: Footprint, on_wait: Callable[[], None], *, stays: bool
    ) -> None:
        started = monotonic()
        demand = newcomer.demand if (newcomer := self._tenant(name)) else Demand()
        while True:
            on_wait()
            is_full = stays and name not in self._kept and len(self._kept) >= self._most_models
            if not (is_full or self._memory.lacking(need)):
                return
            tenants = self._tenants_beside(name)
            try:
                self._check(name, need, tenants)
            except TooLargeError:
                if await in_daemon_thread(self._memory.give_way, name, need):
                    continue
                raise
            if is_full and not tenants:
                raise TooLargeError(
                    f"can't load {name}: the models of --load-model fill --max-loaded-models"
                )
            if victim := choose_victim(tenants, demand, now := monotonic(), now - started):
                metrics.EVICTIONS.labels(model_label(victim)).inc()
                await tenants[victim].evict()
                continue
            may_get_more = (
                tenants or self._memory.reserved_bytes
            ) and now - started < _WAIT_FOR_PEAK
            if not (is_full or may_get_more) and self._fits_barely(name, need):
                return
            await asyncio.sleep(_LOOK_EVERY)

    def _tenants_beside(self, name: str) -> dict[str, Tenant]:
        """The models that this load may evict. Two partly loaded ones mustn't await each other."""
        others = {other: self._tenant(other) for other in self._kept if other != name}
        return {
            other: tenant
            for other, tenant in others.items()
            if tenant and (tenant.is_serving or name not in self._kept)
        }

    def _check(self, name: str, need: Footprint, evictable: Collection[str]) -> None:
        freeing = self._memory.reserved_bytes + sum(sum(self._kept[other]) for other in evictable)
        self._memory.check(name, need, freeing=freeing)

    def _fits_barely(self, name: str, need: Footprint) -> bool:
        try:
            self._memory.check(name, need)
        except TooLargeError:
            return False
        return True

    def _leave(self, name: str, kept: int) -> None:
        self._kept[name].remove(kept)
        if not self._kept[name]:
            del self._kept[name]
        metrics.LOADED.set(len(self._kept))
