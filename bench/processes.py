"""A contestant's processes, taken together: start, pause, weigh and end them."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from bench.contestants import Command


def launch_environment() -> dict[str, str]:
    """Without what imports have added: pixrelay's own OpenMP settings must not reach a peer."""
    return psutil.Process().environ()


class ProcessTree:
    def __init__(self, commands: Iterable[Command], folder: Path, log: Path) -> None:
        inherited: dict[str, object] = {**launch_environment(), "TMPDIR": folder}
        with log.open("w") as output:
            self._roots = [
                subprocess.Popen(
                    command.argv,
                    env={k: str(v) for k, v in (inherited | command.env).items()},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                for command in commands
            ]
        self._known = {psutil.Process(root.pid) for root in self._roots}

    def has_exited(self) -> bool:
        return {root.poll() for root in self._roots} != {None}

    def members(self) -> list[psutil.Process]:
        """Every descendant seen so far that still runs, even if its parent is gone."""
        for process in list(self._known):
            with suppress(psutil.NoSuchProcess):
                self._known.update(process.children(recursive=True))
        self._known = set(filter(_is_alive, self._known))
        return list(self._known)

    def cpu_seconds(self) -> float:
        """User and system time, with that of children that have ended."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def first_commands_cpu_seconds(self) -> float:
        first = psutil.Process(self._roots[0].pid)
        return sum(sum(each.cpu_times()[:4]) for each in (first, *first.children(recursive=True)))

    def rss_mib(self) -> float:
        return self._total(lambda process: process.memory_info().rss) / 2**20

    def _total(self, figure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                total += figure(process)
        return total

    def groups(self) -> set[int]:
        """Some servers leave children behind, or give them groups of their own."""
        groups = set()
        for process in self.members():
            with suppress(ProcessLookupError):
                groups.add(os.getpgid(process.pid))
        return groups

    def send(self, number: signal.Signals) -> None:
        signal_groups(self.groups(), number)


def signal_groups(groups: Iterable[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def wait_until_idle(cpu_seconds: Callable[[], float], limit: float = 20) -> None:
    """A first answer may come while other workers are still loading or compiling."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(0.2)
        if cpu_seconds() - before < 0.04:
            return


def end(trees: list[ProcessTree], grace: float = 3) -> None:
    for tree in trees:
        tree.send(signal.SIGTERM)
        tree.send(signal.SIGCONT)
    deadline = time.monotonic() + grace
    for tree in trees:
        while tree.members():
            if time.monotonic() > deadline:
                tree.send(signal.SIGKILL)
            time.sleep(0.1)
        tree.has_exited()  # reaps


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
