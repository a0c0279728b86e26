"""Duels between this checkout and another install of pixrelay, such as the last release."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from bench import processes
from bench.contestants import CONTESTANTS, PORTS_EACH, serve
from bench.duel import duel
from bench.server import Server
from bench.workloads import Workload


def compare(other: Path, workload: Workload, seconds: float) -> str:
    ours = CONTESTANTS["pixrelay"]
    sides = ours, replace(ours, name="other", launch=serve(program=str(other)))
    servers: dict[str, Server] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for index, side in enumerate(sides * 2):  # a first start fills its conversion cache
                if side.name in servers:
                    processes.end([servers[side.name].processes])
                port = 10000 + index * PORTS_EACH
                servers[side.name] = Server(side, workload.model, port, Path(scratch))
                servers[side.name].wait_for_start(workload)
            mine, theirs = duel(servers, workload, seconds).values()
        finally:
            processes.end([server.processes for server in servers.values()])
    ratios = [own / rival for own, rival in zip(mine, theirs, strict=True)]
    return (
        f"{workload.name:11} {fmean(mine):.1f} against {fmean(theirs):.1f} a second: "
        f"{sum(mine) / sum(theirs):.3f} (quarters: {min(ratios):.3f} to {max(ratios):.3f})"
    )
