"""Loads a user's `Preprocess` class, as ClearML Serving defines it, and runs its methods.

They never run on the server's event loop: plain methods get a pool of threads, and async ones a
loop of their own, so that a method that blocks holds up no probe.
"""

import asyncio
import inspect
import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from pixrelay import errors
from pixrelay.process import metrics
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import THREAD_PREFIX
from pixrelay.process.user_code import user_file
from pixrelay.serving.call import Call

log = logging.getLogger(__name__)

_STAGES = ("preprocess", "process", "postprocess")
_THREADS = f"{THREAD_PREFIX}hook"
_BASE_URL = "CLEARML_DEFAULT_BASE_SERVE_URL"
_SEND_TIMEOUT = 60


def defines_process(path: Path) -> bool:
    with user_file(path) as module:
        return callable(getattr(getattr(module, "Preprocess", None), "process", None))


class Hooks:
    def __init__(self, path: Path, model_path: str | None) -> None:
        """Blocks while the user's code loads."""
        self._threads = ThreadPoolExecutor(max(4, cpu_count()), _THREADS)
        self._loop = asyncio.new_event_loop()
        self._running_since: dict[Future[Any], float] = {}
        threading.Thread(target=self._loop.run_forever, name="async-hooks", daemon=True).start()
        with user_file(path) as module:
            kind: Any = getattr(module, "Preprocess", None)
            if not callable(kind):
                raise errors.StartupError(f"{path} has no class named Preprocess")
            # As in ClearML, this replaces the placeholder that its template declares.
            is_async = any(inspect.iscoroutinefunction(getattr(kind, s, None)) for s in _STAGES)
            kind.send_request = staticmethod(_send_request_async if is_async else _send_request)
            self._instance = kind()
            for method in filter(self.has, _STAGES):
                _check_arguments(path, method, getattr(self._instance, method))
            if self.has("load"):
                # ClearML's template says that the result is kept here.
                loaded = self._call_now("load", model_path)
                if loaded is not None and getattr(self._instance, "_model", None) is None:
                    self._instance._model = loaded

    def has(self, method: str) -> bool:
        return callable(getattr(self._instance, method, None))

    def longest_run(self) -> float:
        """Seconds since the oldest unfinished call of a plain method was made."""
        now = monotonic()
        return now - min(self._running_since.copy().values(), default=now)

    async def run(self, method: str, call: Call, value: Any, state: dict[str, Any]) -> Any:
        """A stage that the class leaves out gives its value back."""
        if not self.has(method):
            return value
        function = getattr(self._instance, method)
        work = partial(function, value, state, partial(metrics.record_statistics, call.model))
        try:
            with call.stage(method):
                if inspect.iscoroutinefunction(function):
                    result = work()
                else:
                    future = self._threads.submit(_guarded, work)
                    self._running_since[future] = monotonic()
                    future.add_done_callback(self._running_since.pop)
                    result = await asyncio.wrap_future(future)
                if inspect.iscoroutine(result):  # also from an async method under a decorator
                    future = asyncio.run_coroutine_threadsafe(_awaited(result), self._loop)
                    return await asyncio.wrap_future(future)
                return result
        except errors.PixrelayError:
            raise
        except Exception as error:
            kind = errors.HookInputError if method == "preprocess" else errors.HookError
            level = logging.DEBUG if kind is errors.HookInputError else logging.ERROR
            log.log(level, "%s raised", method, exc_info=True, extra={"request_id": call.id})
            raise kind(
                f"{errors.HOOK_RAISED[method]} {errors.redact(errors.first_line(error))}"
            ) from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for thread in threading.enumerate():
            if thread.name.startswith(_THREADS):
                thread.join(timeout=0.5)
        try:
            if self.has("unload"):
                self._call_now("unload")
        except Exception:
            log.exception("unload raised")
        sys.stdout.flush()  # a stuck hook makes the process leave without doing so

    def _call_now(self, method: str, *args: Any) -> Any:
        result = getattr(self._instance, method)(*args)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), self._loop).result()
        return result


def _check_arguments(path: Path, method: str, function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, None, None)
    except TypeError:
        raise errors.StartupError(
            f"{path}: {method} must take (self, value, state, collect_custom_statistics_fn)"
        ) from None


# SystemExit would stop the loop that met it, and a future can't carry StopIteration.
def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (SystemExit, StopIteration) as error:
        raise RuntimeError(repr(error)) from error


async def _awaited(coroutine: Any) -> Any:
    try:
        return await coroutine
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


def _send_request(endpoint: str, version: str | None = None, data: Any = None) -> Any:
    """Another endpoint's answer, or None if it refuses. ClearML's ensembles are built on this."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    if not (base := os.environ.get(_BASE_URL)):
        raise RuntimeError(f"send_request needs {_BASE_URL}, the URL of a /serve route")
    url = "/".join(part.strip("/") for part in (base, endpoint, version) if part)
    request = Request(url, json.dumps(data).encode(), {"content-type": "application/json"})
    try:
        with urlopen(request, timeout=_SEND_TIMEOUT) as reply:
            return json.load(reply)
    except HTTPError as refusal:
        refusal.close()
        return None


async def _send_request_async(endpoint: str, version: str | None = None, data: Any = None) -> Any:
    return await asyncio.to_thread(_send_request, endpoint, version, data)
