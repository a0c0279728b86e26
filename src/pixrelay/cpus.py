"""How many cores this process may really use. Every pool is sized from it."""

import math
import os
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
