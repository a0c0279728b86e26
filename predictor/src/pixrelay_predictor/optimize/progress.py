"""Progress goes to standard error, and leaves standard output to the report."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def tracked(items: Sequence[T], step: str) -> Iterable[T]:
    """A bar on a terminal, and a line in a log."""
    if not (console := Console(stderr=True)).is_terminal:
        say(step)
        return items
    # A thread that refreshed the bar would count in the CPU time that is being measured.
    return track(items, step, console=console, transient=True, auto_refresh=False)
