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
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pixrelay import errors
from pixrelay.process import metrics
from pixrelay.process.cpus import cpu_count
from pixrelay.process.threads import THREAD_PREFIX, Job
from pixrelay.process.user_code import user_file
from pixrelay.process.watchdog import Watched
from pixrelay.serving.call import Call
from pixrelay.serving.hook_request import HookRequest

log = logging.getLogger(__name__)

_STAGES = ("preprocess", "process", "postprocess")
_BASE_URL = "CLEARML_DEFAULT_BASE_SERVE_URL"
_SEND_TIMEOUT = 60


def defines_process(path: Path) -> bool:
    with user_file(path) as module:
        return callable(getattr(getattr(module, "Preprocess", None), "process", None))


class Hooks:
    def __init__(self, path: Path, model_path: str | None) -> None:
        """Blocks while the user's code loads."""
        self._thread_name = f"{THREAD_PREFIX}hook-{id(self)}"
        self._threads = ThreadPoolExecutor(max(4, cpu_count()), self._thread_name)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="async-hooks", daemon=True).start()
        try:
            self._load(path, model_path)
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _load(self, path: Path, model_path: str | None) -> None:
        with user_file(path) as module:
            self._module_name = module.__name__
            kind: Any = getattr(module, "Preprocess", None)
            if not callable(kind):
                raise errors.StartupError(f"{path} has no class named Preprocess")
            # As in ClearML, this replaces the placeholder that its template declares.
            is_async = any(inspect.iscoroutinefunction(getattr(kind, s, None)) for s in _STAGES)
            kind.send_request = staticmethod(_send_request_async if is_async else _send_request)
            self._instance = kind()
            stages = {name: getattr(self._instance, name) for name in filter(self.has, _STAGES)}
            self.taking_request = {name for name in stages if _takes(stages[name], "request")}
            self.takes_answer = (
                "postprocess" in stages
                and "process" not in stages  # it replaces the model, and so the task
                and _takes(stages["postprocess"], "answer")
            )
            for name, function in stages.items():
                keywords = ["request"] if name in self.taking_request else []
                keywords += ["answer"] if name == "postprocess" and self.takes_answer else []
                _check_arguments(path, name, function, keywords)
            if self.has("load"):
                # ClearML's template says that the result is kept here.
                loaded = self._call_now("load", model_path)
                if loaded is not None and getattr(self._instance, "_model", None) is None:
                    self._instance._model = loaded

    def has(self, method: str) -> bool:
        return callable(getattr(self._instance, method, None))

    async def run(
        self,
        method: str,
        call: Call,
        value: Any,
        state: dict[str, Any],
        request: Callable[[], HookRequest],
        **keywords: Any,
    ) -> Any:
        """Runs one stage. If the class lacks the method, `value` is returned unchanged."""
        if not self.has(method):
            return value
        collect = partial(metrics.record_statistics, call.model)
        if method in self.taking_request:
            keywords["request"] = request()
        try:
            with call.stage(method):
                return await self._off_loop(method, value, state, collect, **keywords)
        except errors.PixrelayError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # we cancelled the hook
                raise
            if errors.is_out_of_files(error):
                raise errors.UnavailableError("the server has no file descriptor left") from None
            kind = errors.HookInputError if method == "preprocess" else errors.HookError
            level = logging.DEBUG if kind is errors.HookInputError else logging.ERROR
            log.log(level, "%s raised", method, exc_info=True, extra={"request_id": call.id})
            raise kind(f"{method} raised {errors.redact(errors.first_line(error))}") from None

    async def _off_loop(self, method: str, *args: Any, **keywords: Any) -> Any:
        what, function = f"the hook's {method}", getattr(self._instance, method)
        start: Callable[[], Any] = partial(function, *args, **keywords)
        if not inspect.iscoroutinefunction(function):
            with Job(partial(_guarded, what, start)) as job:
                result = await asyncio.wrap_future(self._threads.submit(job))
            if not inspect.iscoroutine(result):  # an async method under a decorator gives one
                return result
            start = lambda: result  # noqa: E731
        with Job(start) as job:
            future = asyncio.run_coroutine_threadsafe(_awaited(job, what), self._loop)
            return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for thread in threading.enumerate():
            if thread.name.startswith(self._thread_name):
                thread.join(timeout=0.5)
        try:
            if self.has("unload"):
                self._call_now("unload")
        except Exception:
            log.exception("unload raised")
        self._loop.call_soon_threadsafe(self._loop.stop)
        sys.modules.pop(self._module_name, None)  # a lazy model's hook is run anew at each load
        sys.stdout.flush()  # if a hook is stuck, the process exits without flushing

    def _call_now(self, method: str, *args: Any) -> Any:
        result = getattr(self._instance, method)(*args)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(_awaited(lambda: result), self._loop).result()
        return result


def _takes(function: Callable[..., Any], name: str) -> bool:
    """Whether the method has this keyword-only parameter. A decorator must accept it too."""
    outer = inspect.signature(function, follow_wrapped=False).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in outer.values())
    asked = outer.get(name) or inspect.signature(function).parameters.get(name)
    return bool(asked and asked.kind is asked.KEYWORD_ONLY and (name in outer or passes_on))


def _check_arguments(
    path: Path, method: str, function: Callable[..., Any], keywords: list[str]
) -> None:
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(None, None, None, **dict.fromkeys(keywords))
    except TypeError:
        problem = f"{path}: {method} must take (self, value, state, collect_custom_statistics_fn)"
        if "answer" in signature.parameters and "answer" not in keywords:
            problem += "; answer goes after a *, in the postprocess of a class without process"
        raise errors.StartupError(problem) from None


# These would stop the event loop, and a future can't carry StopIteration.
_FATAL = SystemExit, KeyboardInterrupt, StopIteration


def _guarded(what: str, work: Callable[[], Any]) -> Any:
    try:
        with Watched(what):
            return work()
    except _FATAL as error:
        raise RuntimeError(repr(error)) from error


async def _awaited(start: Callable[[], Any], watched_as: str = "") -> Any:
    try:
        coroutine = start()
        with Watched(watched_as, coroutine) if watched_as else nullcontext():
            return await coroutine
    except _FATAL as error:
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
