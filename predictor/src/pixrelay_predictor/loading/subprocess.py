"""Converts or examines a model in a child process.

The child's memory is freed when it exits, a crash doesn't harm the server, and its work doesn't
hold our GIL. Also, while torch captures a module, it patches every module in its process.
"""

import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

from pixrelay.errors import StartupError, first_line
from pixrelay.process import cgroups, logs, malloc
from pixrelay.process.optional import how_to_install
from pixrelay.serving.account import rss_of_all
from pixrelay.serving.budget import in_mib
from pixrelay.settings import ServerSettings

T = TypeVar("T")

MORE_MEMORY = "raise --memory-limit or the container's limit"
_MOST_MINUTES = 20
_STOP_AT = 15 / 16  # of the limit; a child can't fill the rest between two measurements
_MEASURE_EVERY = 0.01
_PROGRAM = f"import sys, {__name__} as child; child.work_for(int(sys.argv[1]))"
_FAULTS = {signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL}
_limit: ContextVar[float | None] = ContextVar("limit", default=None)
_children: set[int] = set()


class CrashError(StartupError):
    """A library's native code failed."""


class TooLargeError(StartupError):
    """The model doesn't fit in memory now. It may, once others have gone."""

    def __init__(self, message: str, reached: int = 0) -> None:
        super().__init__(message)
        self.reached = reached  # the bytes that its child process had when it was stopped


@contextmanager
def children_limited_to(limit: float | None) -> Iterator[None]:
    """Limits the total RSS of the server and its children. None means the container's limit."""
    token = _limit.set(limit)
    try:
        yield
    finally:
        _limit.reset(token)


def in_subprocess(work: Callable[[], T]) -> T:
    """`work` and its result must be picklable. Any failure is a StartupError."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            child = start(theirs)
        _children.add(child.pid)
        try:
            ours.send(work)
            _wait_for(ours, child)
            result: T | StartupError = ours.recv()
        except (EOFError, ConnectionError):
            raise _ended_with(child.wait()) from None
        finally:
            child.kill()
            child.wait()
            _children.remove(child.pid)
    if isinstance(result, StartupError):
        raise result
    return result


def start(pipe: Connection) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-c", _PROGRAM, str(pipe.fileno())]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[pipe.fileno()])


def _wait_for(pipe: Connection, child: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + 60 * _MOST_MINUTES
    limit = _limit.get() or cgroups.memory_limit() or math.inf
    while not pipe.poll(1 if limit == math.inf else _MEASURE_EVERY):
        if child.poll() is not None and not pipe.poll():  # a grandchild keeps the pipe open
            raise EOFError
        if time.monotonic() > deadline:
            raise StartupError(f"converting it took over {_MOST_MINUTES} minutes")
        if limit < math.inf:
            _check_memory(child.pid, limit)


def _check_memory(pid: int, limit: float) -> None:
    """Stops the largest child before an OOM kill, which on Kubernetes ends the whole container."""
    sizes = {each: malloc.resident_of(each) for each in _children.copy()}
    is_over = rss_of_all() + sum(sizes.values()) > limit * _STOP_AT
    if is_over and sizes[pid] == max(sizes.values()):
        raise TooLargeError(
            f"converting it was stopped at {in_mib(sizes[pid])}, as the memory is nearly full; "
            + MORE_MEMORY,
            sizes[pid],
        )


def _ended_with(status: int) -> StartupError:
    if -status in _FAULTS:
        return CrashError(f"the process that converts it ended with {signal.Signals(-status).name}")
    if status == -signal.SIGKILL:
        return TooLargeError("the process that converts it was killed, perhaps for memory")
    return StartupError(f"the process that converts it ended with {status}")


def work_for(pipe: int) -> NoReturn:
    """The child's entry point."""
    parent = Connection(pipe)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is one of the expected results
    with suppress(OSError):  # if the kernel kills one process for memory, let it be this one
        Path("/proc/self/oom_score_adj").write_text("1000")
    logs.configure("predictor", ServerSettings(log_level="warning"))
    try:
        work = parent.recv()
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        result = work()
    except StartupError as error:
        result = error  # a pickle keeps its type and message
    except (Exception, SystemExit) as error:
        result = StartupError(how_to_install(error) or first_line(error))
    sys.stdout.flush()
    parent.send(result)
    os._exit(0)  # the model's code may have left threads behind


def _end_with(parent: Connection) -> None:
    parent.poll(None)
    os._exit(1)
