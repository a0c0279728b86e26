"""`python -m bench run` measures and saves; `python -m bench report` writes that into docs/."""

import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import click

from bench import machine, report
from bench.against import compare
from bench.arrivals import highest_rates
from bench.contestants import CONTESTANTS
from bench.prepare import prepare
from bench.results import Results
from bench.run import Plan, Run
from bench.scaling import two_against_one
from bench.venvs import ROOT
from bench.workloads import OUTPUT, WORKLOADS

T = TypeVar("T")
OURS = [name for name, each in CONTESTANTS.items() if each.kind == "ours"]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group()
def main() -> None:
    """Benchmark pixrelay beside other model servers."""


@main.command("run")
@click.option("--contestants", metavar="A,B", help=f"Default: all of {', '.join(CONTESTANTS)}.")
@click.option("--workloads", metavar="A,B", help=f"Default: all of {', '.join(WORKLOADS)}.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1, 600), help="Length of every window.")
@click.option(
    "--duel-seconds",
    type=click.FloatRange(0, 600),
    default=12,
    show_default=True,
    help="How long each side of a duel runs; 0 for no duels.",
)
@click.option(
    "--calibration",
    type=FOLDER,
    envvar="CALIBRATION",
    help="Folder of photos for the INT8 model, which is left out without it.",
)
@click.option("--prepare-only", is_flag=True, help="Install, fetch and convert; measure nothing.")
@click.option("--isolated", is_flag=True, hidden=True)
def run_command(
    contestants: str | None,
    workloads: str | None,
    rounds: int,
    seconds: float | None,
    duel_seconds: float,
    calibration: Path | None,
    prepare_only: bool,
    isolated: bool,
) -> None:
    """Measure, print the tables, and save the results under build/bench."""
    chosen, notes = _choose(contestants, CONTESTANTS), []
    if not calibration and any(contestant.folder == "int8" for contestant in chosen):
        chosen = [contestant for contestant in chosen if contestant.folder != "int8"]
        notes.append("INT8 was left out: `CALIBRATION` named no folder of photos.")
    plan = Plan(chosen, _choose(workloads, WORKLOADS), rounds, seconds, duel_seconds)
    if prepare_only:
        _prepare(plan, calibration)
        return
    _isolate(plan, calibration, isolated)
    results = Results(machine.describe(plan), notes)
    path = OUTPUT / time.strftime("results-%Y%m%d-%H%M%S.json")
    Run(plan, results, path).run()
    print("", report.workload_tables(results), report.targets_table(results), sep="\n\n")
    print(f"\nSaved as {path}")
    if any(one.error for one in (*results.rounds, *results.duels)):
        sys.exit(f"Some rounds were disqualified. The servers' logs are in {OUTPUT / 'logs'}")


@main.command("against")
@click.argument("other", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--workloads", metavar="A,B", default="resnet18,near-empty", show_default=True)
@click.option("--duel-seconds", type=click.FloatRange(1, 600), default=20, show_default=True)
@click.option("--contestant", type=click.Choice(OURS), default="pixrelay", show_default=True)
@click.option("--calibration", type=FOLDER, envvar="CALIBRATION", help="Photos, for INT8.")
def against_command(
    other: Path, workloads: str, duel_seconds: float, contestant: str, calibration: Path | None
) -> None:
    """Duel with OTHER, the `pixrelay` command of another install, and print the ratios."""
    ours = CONTESTANTS[contestant]
    plan = Plan([ours], _choose(workloads, WORKLOADS), 0, None, duel_seconds)
    _prepare(plan, calibration)
    for workload in plan.workloads:
        print(compare(ours, other.absolute(), workload, duel_seconds), flush=True)


@main.command("arrivals")
@click.argument("photos", type=FOLDER)
@click.option(
    "--contestants",
    metavar="A,B",
    default="pixrelay-uint8,tuned,kserve-alone,mosec",
    show_default=True,
)
@click.option("--isolated", is_flag=True, hidden=True)
def arrivals_command(photos: Path, contestants: str, isolated: bool) -> None:
    """Find the highest rate of random arrivals that keeps p99 under 250 ms, on ResNet-18."""
    plan = Plan(_choose(contestants, CONTESTANTS), [WORKLOADS["resnet18"]], 0, None, 0)
    _isolate(plan, photos, isolated)
    for name, rate in highest_rates(plan.contestants, plan.workloads[0], photos).items():
        print(f"{name:20} {rate:.1f} a second")


@main.command("scaling")
@click.option("--duel-seconds", type=click.FloatRange(1, 600), default=20, show_default=True)
def scaling_command(duel_seconds: float) -> None:
    """Duel two predictors with one, each pinned to a core and sent ready tensors."""
    plan = Plan([CONTESTANTS["pixrelay-folder"]], [WORKLOADS["resnet18"]], 0, None, duel_seconds)
    _prepare(plan, None)
    print(two_against_one(plan.workloads[0], duel_seconds))


@main.command("report")
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False
)
def report_command(file: Path | None) -> None:
    """Write FILE, or the latest results, into docs/performance.md."""
    file = file or max(OUTPUT.glob("results-*.json"), default=None)
    if file is None:
        sys.exit("There are no results yet: run `python -m bench run` first.")
    report.write_docs(Results.load(file), ROOT / "docs" / "performance.md")
    print(f"Wrote docs/performance.md from {file}")


def _prepare(plan: Plan, calibration: Path | None) -> None:
    machine.require_tools(plan)
    machine.use_default_settings()
    prepare(plan, calibration)
    _end_servers_on_signals()


def _isolate(plan: Plan, calibration: Path | None, isolated: bool) -> None:
    """Returns only in this command's second run, which has no network."""
    if not isolated:
        _prepare(plan, calibration)
        machine.restart_without_network(["-m", "bench", *sys.argv[1:], "--isolated"])
    machine.furnish_namespaces()
    _end_servers_on_signals()


def _end_servers_on_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, or paused servers would stay
        signal.signal(number, signal.default_int_handler)


def _choose(names: str | None, known: Mapping[str, T]) -> list[T]:
    wanted = set(names.split(",") if names else known)
    if unknown := ", ".join(sorted(wanted - known.keys())):
        raise click.UsageError(f"unknown: {unknown}; choose from {', '.join(known)}")
    return [value for name, value in known.items() if name in wanted]


if __name__ == "__main__":
    main()
