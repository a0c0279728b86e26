"""Duels between this checkout and another install of pixrelay, such as the last release."""

from dataclasses import replace
from pathlib import Path

from bench.contestants import Contestant
from bench.duel import duel, summary
from bench.server import started
from bench.workloads import Workload


def compare(ours: Contestant, other: Path, workload: Workload, seconds: float) -> str:
    sides = ours, replace(ours.run_by(other), name="other")
    with started(sides * 2, workload) as servers:  # a first start fills its conversion cache
        mine, theirs = duel(servers, workload, seconds).values()
    return f"{workload.name:11} {summary(mine, theirs)}"
