"""A real memory limit, as a container has."""

import os
from contextlib import contextmanager

from pixrelay.process import cgroups
from tests.support.services import wait_until


@contextmanager
def container(limit):
    """Options that start a service in a new cgroup, beneath this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in cgroups.MEMBERSHIP.read_text().splitlines())
    own = cgroups.CGROUPS / "memory" / groups.get("memory", "").lstrip("/")
    if not os.access(own, os.W_OK):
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
