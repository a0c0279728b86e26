"""A real memory limit, as a container has."""

import math
import os
from contextlib import contextmanager
from pathlib import Path

from pixrelay.process import cgroups
from pixrelay.settings import MIB
from tests.support.services import wait_until


@contextmanager
def container(limit):
    """Options that start a service in a new cgroup, beneath this process's own."""
    if not os.access(own := _group_in(cgroups.MEMBERSHIP), os.W_OK):
        print("       no cgroup (version 1) can be made, so --memory-limit stands in for one")
        yield {"env": {"PIXRELAY_MEMORY_LIMIT": limit}}
        return
    (group := own / f"pixrelay-stress-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield {"prefix": ("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")}
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "an empty cgroup")
        group.rmdir()


def peak_mib_of_container(service):
    """Of all its processes together. NaN if it has no cgroup of its own."""
    group = _group_in(Path(f"/proc/{service.process.pid}/cgroup"))
    if group == _group_in(cgroups.MEMBERSHIP):
        return math.nan
    return int((group / "memory.max_usage_in_bytes").read_text()) / MIB


def _group_in(membership):
    groups = dict(line.split(":", 2)[1:] for line in membership.read_text().splitlines())
    return cgroups.CGROUPS / "memory" / groups.get("memory", "").lstrip("/")
