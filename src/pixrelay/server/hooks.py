"""Loads a user's `Preprocess` class, as ClearML Serving defines it, and runs its methods.

They never run on the server's event loop: plain methods get a pool of threads, and async ones a
loop of their own, so that a method that blocks holds up no probe.
"""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from pixrelay.cpus import cpu_count
from pixrelay.errors import (
    HookError,
    HookInputError,
    PixrelayError,
    StartupError,
    first_line,
    redact,
)
from pixrelay.server import metrics
from pixrelay.server.call import Call
from pixrelay.user_code import import_file

log = logging.getLogger(__name__)


class Hooks:
    def __init__(self, path: Path, model_path: str | None) -> None:
        """Blocks while the user's code loads."""
        self._threads = ThreadPoolExecutor(max(4, cpu_count()), "hook")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="async-hooks", daemon=True).start()
        kind = getattr(import_file(path), "Preprocess", None)
        if kind is None:
            raise StartupError(f"{path} has no class named Preprocess")
        try:
            self._instance = kind()
            if self.has("load"):
                # ClearML keeps the result here, and classes rely on finding it.
                loaded = self._call_now("load", model_path)
                if loaded is not None and getattr(self._instance, "_model", None) is None:
                    self._instance._model = loaded
        except Exception as error:
            raise StartupError(f"{path}: {first_line(error)}") from error

    def has(self, method: str) -> bool:
        return callable(getattr(self._instance, method, None))

    async def run(self, method: str, call: Call, value: Any, state: dict[str, Any]) -> Any:
        function = getattr(self._instance, method)
        args = (value, state, partial(metrics.record_statistics, call.model))
        try:
            with call.stage(method):
                if not inspect.iscoroutinefunction(function):
                    return await asyncio.wrap_future(self._threads.submit(_guarded, function, args))
                future = asyncio.run_coroutine_threadsafe(_awaited(function, args), self._loop)
                return await asyncio.wrap_future(future)
        except PixrelayError:
            raise
        except Exception as error:
            kind = HookInputError if method == "preprocess" else HookError
            level = logging.DEBUG if kind is HookInputError else logging.ERROR
            log.log(level, "%s raised", method, exc_info=True, extra={"request_id": call.id})
            raise kind(f"{method} raised {redact(first_line(error))}") from None

    def close(self) -> None:
        if self.has("unload"):
            self._call_now("unload")

    def _call_now(self, method: str, *args: Any) -> Any:
        result = getattr(self._instance, method)(*args)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, self._loop).result()
        return result


# SystemExit would stop the loop that met it, and a future can't carry StopIteration.
def _guarded(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except (SystemExit, StopIteration) as error:
        raise RuntimeError(repr(error)) from error


async def _awaited(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return await function(*args)
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error
