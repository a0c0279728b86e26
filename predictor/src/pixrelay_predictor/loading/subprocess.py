"""Converts or examines a model in a process of its own.

That process takes its memory and any crash away with it, and keeps the work off our interpreter's
lock. And while torch captures a module, it patches every module of its process.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from pixrelay.errors import StartupError, first_line
from pixrelay.process import logs
from pixrelay.process.optional import how_to_install
from pixrelay.settings import ServerSettings

T = TypeVar("T")

_MOST_MINUTES = 20  # no other model loads meanwhile
_PROGRAM = f"import sys, {__name__} as child; child.work_for(int(sys.argv[1]))"
_FAULTS = {signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL}


class CrashError(StartupError):
    """A library's native code failed."""


def in_subprocess(work: Callable[[], T]) -> T:
    """`work` and its result must be picklable. Any failure is a StartupError."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            child = start(theirs)
        try:
            ours.send(work)
            _wait_for(ours, child)
            result: T | StartupError = ours.recv()
        except (EOFError, ConnectionError):
            raise _ended_with(child.wait()) from None
        finally:
            child.kill()
            child.wait()
    if isinstance(result, StartupError):
        raise result
    return result


def start(pipe: Connection) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-c", _PROGRAM, str(pipe.fileno())]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[pipe.fileno()])


def _wait_for(pipe: Connection, child: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + 60 * _MOST_MINUTES
    while not pipe.poll(1):
        if child.poll() is not None and not pipe.poll():  # a process that it forked holds the pipe
            raise EOFError
        if time.monotonic() > deadline:
            raise StartupError(f"converting it took over {_MOST_MINUTES} minutes")


def _ended_with(status: int) -> StartupError:
    if -status in _FAULTS:
        return CrashError(f"the process that converts it ended with {signal.Signals(-status).name}")
    cause = "was killed, perhaps for memory" if status == -9 else f"ended with {status}"
    return StartupError(f"the process that converts it {cause}")


def work_for(pipe: int) -> NoReturn:
    """All that the child does."""
    parent = Connection(pipe)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is one of the expected results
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
