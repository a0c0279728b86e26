"""Runs the scenarios, prints their figures, and fails if one misses its bound."""

import sys
import tempfile
import time
from pathlib import Path

import click
import uvloop

from stress import bulk, fairness, faults, limits, many, memory, overload, soak, tiles
from stress.report import Report

SCENARIOS = {
    "overload": overload.overload,
    "faults": faults.faults,
    "swap": faults.swap,
    "limits": limits.limits,
    "memory": memory.memory,
    "tiles": tiles.tiles,
    "lazy": many.lazy,
    "many": many.many,
    "fairness": fairness.fairness,
    "scaling": limits.scaling,
    "bulk": bulk.bulk,
    "soak": soak.soak,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--length", default=1.0, help="Scales each load's seconds and the soak's requests.")
def main(names, length):
    report = Report()
    for name in names or SCENARIOS:
        print(f"\n{name}", flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="pixrelay-stress-") as folder:
            uvloop.run(SCENARIOS[name](report, Path(folder), length))
        print(f"  took {time.monotonic() - started:.0f} s", flush=True)
    sys.exit(f"\n{report.misses} missed" if report.misses else 0)


main()
