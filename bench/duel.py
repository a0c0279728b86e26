"""A ratio of rates that a drifting machine can't bend: contestants alternate in short slices.

Every contestant's callers stay connected, and all but one contestant are paused. What is in
progress at a pause goes on in the next slice, so only the ends of the whole duel have edges.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import TYPE_CHECKING

from bench.load import PATIENCE
from bench.workloads import Workload

if TYPE_CHECKING:
    from bench.server import Server

SLICE = 0.25
PARTS = 4  # of a duel; how far they disagree shows how far the whole can be trusted
_WARM_UP_SLICES = 4

# Works for about so many seconds; returns the answers that it gave and the seconds that it took.
Turn = Callable[[float], tuple[int, float]]


def duel(
    runners: Mapping[str, "Server"], workload: Workload, seconds: float
) -> dict[str, list[float]]:
    """Each contestant's rate in each part. Each runs for `seconds` in all."""
    # Each side's callers must also outlast the others' warm-ups, which are long for a slow model.
    longest = (seconds + PATIENCE) * len(runners)
    with ExitStack() as stack:
        turns = {
            name: stack.enter_context(runner.in_turns(workload, longest))
            for name, runner in runners.items()
        }
        # No pause may outlast a round of turns: Triton takes a second's silence for a dead model.
        for runner in runners.values():
            stack.callback(runner.resume)
        return rates_by_part(turns, seconds)


def rates_by_part(turns: Mapping[str, Turn], seconds: float) -> dict[str, list[float]]:
    alternate(turns, _WARM_UP_SLICES)
    parts = [alternate(turns, max(1, round(seconds / SLICE / PARTS))) for _ in range(PARTS)]
    return {name: [part[name] for part in parts] for name in turns}


def alternate(turns: Mapping[str, Turn], slices: int) -> dict[str, float]:
    answers, seconds = dict.fromkeys(turns, 0), dict.fromkeys(turns, 0.0)
    for _ in range(slices):
        for name, turn in turns.items():
            count, taken = turn(SLICE)
            answers[name] += count
            seconds[name] += taken
    return {name: answers[name] / seconds[name] for name in turns}


def summary(mine: list[float], theirs: list[float]) -> str:
    ratios = [own / rival for own, rival in zip(mine, theirs, strict=True)]
    return (
        f"{fmean(mine):.1f} against {fmean(theirs):.1f} a second: "
        f"{sum(mine) / sum(theirs):.3f} (quarters: {min(ratios):.3f} to {max(ratios):.3f})"
    )
