"""Duels between this checkout and another install of pixrelay, such as the last release."""

from dataclasses import replace
from pathlib import Path

from bench.contestants import Command, Contestant
from bench.duel import duel, summary
from bench.server import started
from bench.workloads import Model, Workload


def compare(ours: Contestant, other: Path, workload: Workload, seconds: float) -> str:
    def launch(model: Model, port: int) -> list[Command]:
        return [replace(c, argv=[str(other), *c.argv[1:]]) for c in ours.launch(model, port)]

    sides = ours, replace(ours, name="other", launch=launch)
    with started(sides * 2, workload) as servers:  # a first start fills its conversion cache
        mine, theirs = duel(servers, workload, seconds).values()
    return f"{workload.name:11} {summary(mine, theirs)}"
