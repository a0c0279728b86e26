"""The limits of the container that this process runs in."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**62  # version 1 writes a number above this


def cpu_quotas() -> list[float]:
    """In cores."""
    found = _numbers("cpu", ["cfs_quota_us", "cfs_period_us"])
    return [quota / period for quota, period in found if quota > 0]


def memory_limit() -> int | None:
    found = _numbers("memory", ["limit_in_bytes"])
    return min((limit for (limit,) in found if limit < _NO_LIMIT), default=None)


def _numbers(controller: str, version_1_files: list[str]) -> Iterator[list[int]]:
    """Of this process's cgroup, and of each above it."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        files = [f"{controller}.{name}" for name in (version_1_files if controllers else ["max"])]
        # In a container the group's own folder may be mounted as the root.
        for folder in (relative := Path(group.lstrip("/")), *relative.parents):
            with suppress(OSError, ValueError):  # no such folder, or a limit of "max"
                texts = [(CGROUPS / controllers / folder / name).read_text() for name in files]
                yield list(map(int, " ".join(texts).split()))
