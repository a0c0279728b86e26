"""Runs services as child processes that live and stop together."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.sharedctypes import RawArray

from pixrelay.errors import StartupError
from pixrelay.process import shared_state

Job = Callable[[], None]
_YES = 10  # an exit status


def supervise(tiers: Sequence[Sequence[Job]]) -> None:
    """Run every job until a signal comes or one ends; then stop the tiers, last first.

    A tier holds the workers of one service. Later tiers call earlier ones, so they drain first.
    """
    # Forking is safe and quick here: no thread has started, and gRPC is not imported yet.
    context = multiprocessing.get_context("fork")
    failures, report = context.Pipe(duplex=False)  # workers fail alike; one message is reported
    with tempfile.TemporaryDirectory(prefix="pixrelay-metrics-") as metrics:
        states = [list(RawArray(shared_state.ProcessState, len(tier))) for tier in tiers]

        def work(tier: int, worker_index: int) -> None:
            shared_state.attach(states, tier, worker_index)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us in order on Ctrl-C
            if len(tiers[tier]) > 1:
                os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
            try:
                tiers[tier][worker_index]()
            except StartupError as error:
                report.send(str(error)[:4000])  # few enough bytes to be written in one piece
                sys.exit(1)

        children = [
            [context.Process(target=work, args=(tier, index)) for index in range(len(jobs))]
            for tier, jobs in enumerate(tiers)
        ]
        processes = [child for workers in children for child in workers]
        for child in processes:
            child.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            wait([child.sentinel for child in processes])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            for workers in reversed(children):
                for child in workers:
                    child.terminate()
                for child in workers:
                    child.join()
        finally:  # a second Ctrl-C does not wait for the drain
            for child in processes:
                child.kill()
    if failures.poll():
        raise StartupError(failures.recv())
    # A child that had not set up its handlers yet was ended by our own SIGTERM.
    failed = [code for child in processes if (code := child.exitcode) not in (0, -signal.SIGTERM)]
    if failed and failed[0] and failed[0] < 0:
        raise StartupError(f"a service was killed by {signal.Signals(-failed[0]).name}")
    sys.exit(1 if failed else 0)


def true_in_child(question: Callable[[], bool]) -> bool:
    """Runs `question` in a child process. A failure there counts as False."""

    def answer() -> None:
        with suppress(StartupError):
            os._exit(_YES if question() else 0)

    child = multiprocessing.get_context("fork").Process(target=answer)
    child.start()
    child.join()
    return child.exitcode == _YES
