"""Runs services as child processes that live and stop together."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from pixrelay.errors import StartupError
from pixrelay.process import family

Job = Callable[[], None]
_YES = 10  # an exit status


def supervise(tiers: Sequence[Sequence[Job]]) -> None:
    """Run every job until a signal comes or one ends; then stop the tiers, last first.

    A tier holds the workers of one service. Later tiers call earlier ones, so they drain first.
    """
    # Forking is safe and quick here: no thread has started, and gRPC is not imported yet.
    context = multiprocessing.get_context("fork")
    failures, report = context.Pipe(duplex=False)  # workers fail alike, and one message is enough
    with tempfile.TemporaryDirectory(prefix="pixrelay-metrics-") as metrics:
        services = [family.shared_members(len(tier)) for tier in tiers]
        command = [member for service in services for member in service]

        def start(job: Job, member: family.Member, service: list[family.Member]) -> None:
            family.join(member, service, command)
            _child(job, metrics if service[1:] else "", report)

        children = [
            [
                context.Process(target=start, args=(job, member, service))
                for job, member in zip(tier, service, strict=True)
            ]
            for tier, service in zip(tiers, services, strict=True)
        ]
        everyone = [child for tier in children for child in tier]
        for child in everyone:
            child.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            wait([child.sentinel for child in everyone])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            for tier in reversed(children):
                for child in tier:
                    child.terminate()
                for child in tier:
                    child.join()
        finally:  # a second Ctrl-C does not wait for the drain
            for child in everyone:
                child.kill()
    if failures.poll():
        raise StartupError(failures.recv())
    # A child that had not set up its handlers yet was ended by our own SIGTERM.
    failed = [code for child in everyone if (code := child.exitcode) not in (0, -signal.SIGTERM)]
    if failed and failed[0] and failed[0] < 0:
        raise StartupError(f"a service was killed by {signal.Signals(-failed[0]).name}")
    sys.exit(1 if failed else 0)


def true_in_child(question: Callable[[], bool]) -> bool:
    """Asks in a process of its own. A failure there counts as no."""

    def answer() -> None:
        with suppress(StartupError):
            os._exit(_YES if question() else 0)

    child = multiprocessing.get_context("fork").Process(target=answer)
    child.start()
    child.join()
    return child.exitcode == _YES


def _child(job: Job, shared_metrics: str, report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us all; the parent sets the order
    if shared_metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared_metrics
    try:
        job()
    except StartupError as error:
        report.send(str(error)[:4000])  # few enough bytes to be written in one piece
        sys.exit(1)
