"""Callers that each wait for one answer before they ask again, and the rate that they get.

A window is short, so its edges matter. It opens when every caller has had an answer, the load
stays on until every request that overlaps it is answered, and such a request counts for the share
of its time that falls inside. Slow or batching servers then neither gain nor lose at the edges.
"""

import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from bench.apis import Payload

PATIENCE = 60  # seconds, for any one answer

# For each caller, the monotonic times at which its answers came.
Answers = list[list[float]]


class DisqualifiedError(Exception):
    """A contestant didn't start, or gave a wrong answer, an error or none."""


@dataclass(frozen=True)
class Window:
    rate: float
    p50_ms: float
    p99_ms: float


def window_of(answers: Answers, start: float, end: float) -> Window:
    requests = [pair for times in answers for pair in pairwise(times)]
    inside = [(sent, done) for sent, done in requests if sent < end and done > start]
    count = sum((min(done, end) - max(sent, start)) / (done - sent) for sent, done in inside)
    p50, p99 = np.percentile([1000 * (done - sent) for sent, done in inside], [50, 99])
    return Window(count / (end - start), float(p50), float(p99))


def watch(answers: Callable[[], Answers], warm_up: float, seconds: float) -> Window:
    """Measure a load that is already running."""

    def wait_for_answers_after(moment: float) -> None:
        _wait_until(lambda: all(times and times[-1] > moment for times in answers()))

    time.sleep(warm_up)
    wait_for_answers_after(0)
    start = time.monotonic()
    time.sleep(seconds)
    wait_for_answers_after(start + seconds)
    return window_of(answers(), start, start + seconds)


def run_wrk(
    url: str, payload: Payload, connections: int, warm_up: float, seconds: float
) -> tuple[Window, int]:
    """The window, and how many requests were sent in all. Every one has been answered."""
    with callers(url, payload, connections, warm_up + seconds) as (answers, finish):
        window = watch(answers, warm_up, seconds)
        finish()
        return window, sum(map(len, answers()))


@contextmanager
def callers(
    url: str, payload: Payload, connections: int, seconds: float
) -> Iterator[tuple[Callable[[], Answers], Callable[[], None]]]:
    """Gives their answers so far, and a way to have each leave after its next one."""
    headers, body = payload
    limit = seconds + 3 * PATIENCE
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "body").write_bytes(body)
        logs = [folder / str(connection) for connection in range(connections)]
        for log in logs:
            log.touch()
        argv = [
            *("wrk", f"-t{connections}", f"-c{connections}", f"-d{limit:.0f}"),
            *(f"--timeout={PATIENCE}", f"--script={Path(__file__).with_name('wrk.lua')}"),
            *(f"--header={key}: {value}" for key, value in headers.items()),
            *(url, "--", name),
        ]

        def answers() -> Answers:
            if wrk.poll() is not None:
                raise DisqualifiedError(f"wrk ended early, with status {wrk.returncode}")
            return [_answer_times(log.read_text()) for log in logs]

        def finish() -> None:
            (folder / "stop").touch()
            _wait_until(lambda: all(log.read_text().endswith("done\n") for log in logs))

        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield answers, finish
            finally:
                wrk.send_signal(signal.SIGINT)
                summary = wrk.communicate()[0]
            if errors := re.search("Socket errors: .*", summary):
                raise DisqualifiedError(errors[0])


def _answer_times(log: str) -> list[float]:
    lines = re.findall(r"^(\S+) (\d+)\n", log, re.MULTILINE)
    if refusals := {status for _, status in lines if not status.startswith("2")}:
        raise DisqualifiedError(f"HTTP {', '.join(sorted(refusals))} under load")
    return [float(moment) for moment, _ in lines]


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise DisqualifiedError(f"a caller had no answer for {PATIENCE} s")
        time.sleep(0.05)
