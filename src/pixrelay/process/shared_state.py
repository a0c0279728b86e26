"""The state of each process of one command, in memory that they all share."""

import ctypes
import os
from collections.abc import Sequence


class ProcessState(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int),
        ("idle_rss", ctypes.c_int64),  # in bytes, while it serves no request
        ("claimed", ctypes.c_int64),  # by its requests
        ("unclaimed", ctypes.c_int64),  # the RSS above idle that no claim explains
        ("has_hung", ctypes.c_bool),
    )


this_process = ProcessState()
all_processes: Sequence[ProcessState] = [this_process]
workers: Sequence[ProcessState] = [this_process]  # of the same service


def attach(
    services: Sequence[Sequence[ProcessState]], service_index: int, worker_index: int
) -> None:
    """Call it in a child, with the states that its parent allocated before the fork."""
    global this_process, workers, all_processes
    all_processes = [state for service in services for state in service]
    workers = services[service_index]
    this_process = workers[worker_index]
    this_process.pid = os.getpid()


def has_other_service() -> bool:
    """Whether the command runs both services, as `serve` does. If one ends, so does the other."""
    return len(all_processes) > len(workers)
