"""A process's share of --memory-limit, from which requests claim memory before they use it."""

import asyncio
import logging
import math
from time import monotonic

from pixrelay.errors import LimitError
from pixrelay.process import cgroups, family, malloc
from pixrelay.serving.budget import Budget, in_mib
from pixrelay.settings import MIB, ServerSettings

log = logging.getLogger(__name__)

_USABLE = 7 / 8  # the rest is for connections, small decodes and the allocator's waste
# gRPC tells a message's size only once it has it. Two may be arriving that nobody has claimed,
# and one of them is copied twice.
_UNCLAIMED_MESSAGES = 4
_LEAST = 64 * MIB
_LOOK_EVERY = 1.0
_LOOK_AFTER = 16 * MIB  # of claims
_MOST_HOARDED = 256 * MIB


def share_of_limit(settings: ServerSettings) -> float:
    """For each process of this command. Infinite if there is no limit."""
    limit = settings.memory_limit or cgroups.memory_limit() or math.inf
    return limit / len(family.everyone)


def largest_grpc_reply(settings: ServerSettings) -> int:
    return int(min(max(share_of_limit(settings) / 16, 8 * MIB), 2**31 - 1))


def largest_grpc_request(settings: ServerSettings) -> int:
    """A little over --max-body-bytes, the refusal is ours, with our code and the setting's name."""
    most = settings.max_body_bytes
    if share_of_limit(settings) < math.inf:
        return min(most + max(most // 8, MIB), largest_grpc_reply(settings))
    return min(2 * most, largest_grpc_reply(settings))


class Account(Budget):
    """Claims are estimates, and users' code makes none, so the real memory is watched too."""

    def __init__(self, settings: ServerSettings) -> None:
        self.share = share_of_limit(settings)
        self._set_aside = _UNCLAIMED_MESSAGES * largest_grpc_request(settings)
        self._is_loading = True
        self._claimed_since_look = 0.0
        self._next_trim = 0.0
        self._unclaimed = 0.0  # in use beside the claims
        self._unclaimed_when_quiet = 0.0
        family.me.resting_bytes = malloc.resident()
        super().__init__(max(self._left(), _LEAST), "--memory-limit")

    def check_size(self, claim: float) -> None:
        if claim > self.largest:
            raise LimitError(
                f"it needs {in_mib(claim)} of memory, and a request may have "
                f"{in_mib(self.largest)} (--memory-limit)"
            )

    def free_before(self, growth: float) -> float:
        self._claimed_since_look += growth
        if self._claimed_since_look > _LOOK_AFTER:
            is_tight = self._in_use() + self.held + growth + self.reserve > self.size
            if is_tight and (start := monotonic()) > self._next_trim:
                malloc.trim()
                self._next_trim = start + 10 * (monotonic() - start)  # the loop has other work
            self._look()
        return self.size - self.held - self._unclaimed

    def settle(self) -> None:
        """Call it once models have come or gone: what the service holds now, it keeps."""
        self._is_loading = True
        malloc.trim()
        self._look()
        self._is_loading = False
        if self._left() < _LEAST:
            log.warning(
                "the memory limit leaves requests less than the %s that they are given, "
                "so the service may be killed; raise --memory-limit or the container's limit",
                in_mib(_LEAST),
            )
        elif self.size < math.inf:
            sizes = map(in_mib, (self.size, self.largest))
            log.info("requests may hold %s of memory, and one %s (--memory-limit)", *sizes)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            # Each thread's arena keeps its own peak.
            if self._in_use() > min(self.held + (self.reserve or math.inf), _MOST_HOARDED):
                await asyncio.to_thread(malloc.trim)
            self._look()

    def _left(self) -> float:
        resting = sum(member.resting_bytes for member in family.everyone) / len(family.everyone)
        return self.share * _USABLE - resting - self._set_aside

    def _in_use(self) -> int:
        return max(0, malloc.resident() - int(family.me.resting_bytes))

    def _look(self) -> None:
        # Requests may have been in progress when the loading ended, so it can still fall.
        if (resident := malloc.resident()) < family.me.resting_bytes or self._is_loading:
            family.me.resting_bytes = resident
        self.resize(max(self._left(), _LEAST))
        self._claimed_since_look, in_use = 0, self._in_use()
        # Claims are generous, so large ones would hide what a model or hook has kept.
        if self.held < self.reserve:
            self._unclaimed_when_quiet = in_use - self.held
        unclaimed = max(0, in_use - self.held, min(self._unclaimed_when_quiet, in_use))
        self._unclaimed = min(unclaimed, self.largest)  # small requests are served whatever it is
