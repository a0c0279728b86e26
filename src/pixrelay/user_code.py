"""Loading code and models that the user brought."""

import asyncio
import importlib.util
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TypeVar, TypeVarTuple

from pixrelay.errors import StartupError, first_line

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

THREAD_PREFIX = "pixrelay-"  # of threads that may be stuck in someone else's code at exit
_serial = count()


def import_file(path: Path) -> ModuleType:
    """Runs a Python file, which may import its neighbours."""
    # Two files may share a name, and neither may shadow an installed package.
    spec = importlib.util.spec_from_file_location(f"pixrelay_user_{next(_serial)}", path)
    if spec is None or spec.loader is None:
        raise StartupError(f"{path}: expected a Python file, with a name that ends in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise StartupError(f"{path}: {first_line(error)}") from error
    return module


async def in_daemon_thread(work: Callable[[*Ts], T], *args: *Ts) -> T:
    """Unlike an executor's thread, this one does not hold up a service that is told to stop."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except SystemExit as error:
            future.set_exception(StartupError(f"code that was loading called exit({error.code!r})"))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"{THREAD_PREFIX}load", daemon=True).start()
    return await asyncio.wrap_future(future)
