"""How many cores this process may really use, and how its threads share them."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


@cache
def cpu_count() -> int:
    """The affinity mask, capped by the container's CPU limit rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = cpu_quotas(MEMBERSHIP, CGROUPS)
    return min([cores or 1, *map(math.ceil, quotas)])


def schedule_as_batch() -> None:
    """Threads started from now on wait for a core when they wake, and preempt nobody.

    A request wakes a dozen threads. Each preemption would cost the running one its caches.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The limits, in cores, of this process's cgroup and of those above it (v1 and v2)."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # In a container the group's own folder may be mounted as the root.
        for folder in (relative := Path(group.lstrip("/")), *relative.parents):
            with suppress(OSError, ValueError):  # no such folder, or a quota of "max"
                texts = [(root / controllers / folder / name).read_text() for name in files]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield quota / period
