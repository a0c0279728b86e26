"""Detects a model or hook that hangs, and a process that has run out of file descriptors."""

import logging
import os
import resource
import sys
import threading
import time
import traceback
from types import CoroutineType
from typing import Any

from pixrelay.errors import is_out_of_files
from pixrelay.process import shared_state

log = logging.getLogger(__name__)

_CHECK_EVERY = 0.5
_WARN_EVERY = 60.0
_running: set["Watched"] = set()


class Watched:
    """A `with` block around third-party code, which runs in this thread or as `coroutine`."""

    __slots__ = ("coroutine", "since", "thread", "what")

    def __init__(self, what: str, coroutine: "CoroutineType[Any, Any, Any] | None" = None) -> None:
        self.what = what
        self.coroutine = coroutine
        self.thread = threading.get_ident()
        self.since = time.monotonic()

    def __enter__(self) -> None:
        _running.add(self)

    def __exit__(self, *_: object) -> None:
        _running.remove(self)

    def stack(self) -> traceback.StackSummary:
        """Innermost call first."""
        if self.coroutine and not self.coroutine.cr_running:
            frame = self.coroutine.cr_frame
        else:
            frame = sys._current_frames().get(self.thread)
        return traceback.StackSummary.extract(traceback.walk_stack(frame) if frame else [], limit=8)


def has_hung() -> bool:
    """In any process of this command: a probe reaches only one of them."""
    return any(state.has_hung for state in shared_state.all_processes)


def start(hang_timeout: float) -> None:
    """In a thread of its own, since the event loop may be what hangs."""
    threading.Thread(target=_watch, args=(hang_timeout,), name="watchdog", daemon=True).start()


def _watch(hang_timeout: float) -> None:
    warned = -_WARN_EVERY
    while True:
        time.sleep(_CHECK_EVERY)
        _check_for_hangs(hang_timeout)
        if time.monotonic() - warned > _WARN_EVERY and _has_no_file_left():
            warned = time.monotonic()
            most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            log.error("all %d file descriptors are in use, so connections fail (ulimit -n)", most)


def _check_for_hangs(timeout: float) -> None:
    oldest = min(_running.copy(), key=lambda watched: watched.since, default=None)
    hung = oldest if oldest and time.monotonic() - oldest.since >= timeout else None
    if hung and not shared_state.this_process.has_hung:
        where = " < ".join(f"{at.name} ({at.filename}:{at.lineno})" for at in hung.stack())
        log.error(
            "%s has run for over %g s (--hang-timeout), so liveness fails; it is in %s",
            *(hung.what, timeout, where),
        )
    shared_state.this_process.has_hung = bool(hung)


def _has_no_file_left() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return is_out_of_files(error)
    return False
