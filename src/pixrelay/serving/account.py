"""The part of --memory-limit from which requests claim memory before they use it.

A command's processes share it, since one of them may need most of it for a large photo. Each is
guaranteed a small part, so that the transformer can't starve the predictor that it waits for.
"""

import asyncio
import logging
import math
import os
from time import monotonic

from pixrelay.errors import LimitError
from pixrelay.process import cgroups, malloc, shared_state
from pixrelay.serving.budget import Budget, in_mib
from pixrelay.settings import MIB, ServerSettings

log = logging.getLogger(__name__)

_USABLE = 7 / 8  # the rest is for connections, small decodes and the allocator's waste
# gRPC reveals a message's size only after receiving it, so it can't be claimed in advance. Two may
# be arriving at once, and one of them is copied twice.
_UNCLAIMED_MESSAGES = 4
_MIN_SIZE = 64 * MIB
_FAIR_PART = 1 / 16  # the share of the limit that models must leave for requests
_GUARANTEED = 1 / 4  # of an equal share
_MEASURE_EVERY = 1.0
_MEASURE_AFTER = 16 * MIB  # RSS is also measured whenever this much has been claimed
_TRIM_ABOVE = 256 * MIB


def memory_limit(settings: ServerSettings) -> float:
    """In bytes, for all the processes of this command. Infinite if there is none."""
    return settings.memory_limit or cgroups.memory_limit() or math.inf


def share_of_limit(settings: ServerSettings) -> float:
    """The bytes of an equal share for each process of this command."""
    return memory_limit(settings) / len(shared_state.all_processes)


def largest_grpc_reply(settings: ServerSettings) -> int:
    return int(min(max(share_of_limit(settings) / 16, 8 * MIB), 2**31 - 1))


def largest_grpc_request(settings: ServerSettings) -> int:
    """Above --max-body-bytes, so that a message just past it gets our error and not gRPC's."""
    most = settings.max_body_bytes
    if share_of_limit(settings) < math.inf:
        return min(most + max(most // 8, MIB), largest_grpc_reply(settings))
    return min(2 * most, largest_grpc_reply(settings))


def rss_of_all() -> int:
    """The current RSS of all the processes of this command."""
    others = (state for state in shared_state.all_processes if state.pid not in (0, os.getpid()))
    return malloc.resident() + sum(malloc.resident_of(state.pid) for state in others)


def take_baseline() -> None:
    """Takes the current RSS as the idle baseline, which counts as the models' memory."""
    shared_state.this_process.idle_rss = malloc.resident()


def left_for_models(settings: ServerSettings) -> float:
    """The bytes left for more models, after a fair part for requests. It may be negative."""
    processes, own = shared_state.all_processes, shared_state.this_process
    own.idle_rss = min(own.idle_rss or math.inf, malloc.resident())
    share = share_of_limit(settings)
    for_requests = _set_aside(settings) + max(_MIN_SIZE, share * _FAIR_PART)
    return sum(share * _USABLE - for_requests - int(state.idle_rss) for state in processes)


def left_for_loads(settings: ServerSettings) -> float:
    """The bytes that a load may use temporarily, beside the requests now in flight."""
    return memory_limit(settings) * _USABLE - rss_of_all()


def _set_aside(settings: ServerSettings) -> int:
    return _UNCLAIMED_MESSAGES * largest_grpc_request(settings)


class Account(Budget):
    """The memory budget. It also watches RSS, since claims are estimates and hooks make none."""

    def __init__(self, settings: ServerSettings) -> None:
        self.share = share_of_limit(settings)
        self._set_aside = _set_aside(settings)
        self._is_loading = True
        self._newly_claimed = 0.0
        self._next_trim = 0.0
        self._unclaimed_when_idle = 0.0
        self._state = shared_state.this_process
        self._state.unclaimed = 0
        self._others = [each for each in shared_state.all_processes if each is not self._state]
        take_baseline()
        super().__init__(0, "--memory-limit")
        self._divide()

    @property
    def held(self) -> int:
        """It is kept in shared memory, where the command's other processes read it."""
        return self._state.claimed  # type: ignore[no-any-return]

    @held.setter
    def held(self, size: int) -> None:
        self._state.claimed = size

    def check_size(self, claim: float) -> None:
        if claim > self.largest:
            raise LimitError(
                f"it needs {in_mib(claim)} of memory, and a request may have "
                f"{in_mib(self.largest)} (--memory-limit)"
            )

    def measure_free(self, growth: float) -> float:
        self._newly_claimed += growth
        if self._newly_claimed > _MEASURE_AFTER:
            is_tight = self._rss_above_idle() + self.held + growth + self.reserve > self.size
            if is_tight and (start := monotonic()) > self._next_trim:
                malloc.trim()
                self._next_trim = start + 10 * (monotonic() - start)  # trimming blocks the loop
            self._measure()
        guaranteed = self._guaranteed
        beyond = sum(max(0, each.claimed + each.unclaimed - guaranteed) for each in self._others)
        return self.size - int(self._state.claimed + self._state.unclaimed) - beyond

    def settle(self) -> None:
        """Takes the current RSS as the idle baseline. Call it once models have come or gone."""
        self._is_loading = True
        malloc.trim()
        self._measure()
        self._is_loading = False
        if self._for_requests() < _MIN_SIZE:
            log.warning(
                "the memory limit leaves requests less than the %s that they are given, "
                "so the service may be killed; raise --memory-limit or the container's limit",
                in_mib(_MIN_SIZE),
            )
        elif self.size < math.inf:
            sizes = map(in_mib, (self.size, self.largest))
            log.info("requests may hold %s of memory, and one %s (--memory-limit)", *sizes)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_MEASURE_EVERY)
            # The heap stays at its peak size until it is trimmed.
            if self._rss_above_idle() > min(self.held + (self.reserve or math.inf), _TRIM_ABOVE):
                await asyncio.to_thread(malloc.trim)
            self._measure()

    def _divide(self) -> None:
        """Sets each process's guaranteed part. This one may hold all but the others' parts."""
        share, others = max(self._for_requests(), _MIN_SIZE), len(self._others)
        self._guaranteed = max(share * _GUARANTEED, _MIN_SIZE)
        self.resize(share + others * (share - self._guaranteed) if share < math.inf else share)

    def _for_requests(self) -> float:
        """An equal share of what the idle processes leave."""
        processes = shared_state.all_processes
        idle = sum(state.idle_rss for state in processes) / len(processes)
        return self.share * _USABLE - idle - self._set_aside

    def _rss_above_idle(self) -> int:
        return max(0, malloc.resident() - int(self._state.idle_rss))

    def _measure(self) -> None:
        # Requests may have been in flight when the baseline was taken, so it can still fall.
        if (rss := malloc.resident()) < self._state.idle_rss or self._is_loading:
            self._state.idle_rss = rss
        self._divide()
        self._newly_claimed, in_use = 0, self._rss_above_idle()
        # Claims overestimate, so large ones would hide memory that a model or hook has kept.
        # Measure that while little is claimed.
        if self.held < self.reserve:
            self._unclaimed_when_idle = in_use - self.held
        unclaimed = max(0, in_use - self.held, min(self._unclaimed_when_idle, in_use))
        self._state.unclaimed = int(min(unclaimed, self.largest))  # so small requests always fit
