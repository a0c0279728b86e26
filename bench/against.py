"""Duels between this checkout and another install of pixrelay, such as the last release."""

from dataclasses import replace
from pathlib import Path

from bench.contestants import CONTESTANTS, serve
from bench.duel import duel, summary
from bench.server import started
from bench.workloads import Workload


def compare(other: Path, workload: Workload, seconds: float) -> str:
    ours = CONTESTANTS["pixrelay"]
    sides = ours, replace(ours, name="other", launch=serve(program=str(other)))
    with started(sides * 2, workload) as servers:  # a first start fills its conversion cache
        mine, theirs = duel(servers, workload, seconds).values()
    return f"{workload.name:11} {summary(mine, theirs)}"
