"""How many cores this process may really use, and how its threads share them."""

import math
import os
import sys
from contextlib import suppress
from functools import cache

from pixrelay.process.cgroups import cpu_quotas


@cache
def cpu_count() -> int:
    """The affinity mask, capped by the container's CPU limit rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, cpu_quotas())])


def schedule_as_batch() -> None:
    """Sets SCHED_BATCH, so that threads started from now on don't preempt others when they wake.

    A request wakes a dozen threads, and each preemption would cost the running one its CPU caches.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
