"""`python -m bench run` and `duels` measure and save; `report` writes that into the docs."""

import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import click

from bench import machine, report
from bench.against import compare
from bench.arrivals import highest_rates
from bench.contestants import CONTESTANTS, Contestant
from bench.prepare import NEEDS_PHOTOS, prepare
from bench.results import Results
from bench.run import Plan, Run, lineups, lineups_for
from bench.scaling import two_against_one
from bench.targets import TARGETS, standing
from bench.venvs import ROOT
from bench.workloads import OUTPUT, WORKLOADS, Workload

T = TypeVar("T")
OURS = [name for name, each in CONTESTANTS.items() if each.kind == "ours"]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DUELS = OUTPUT / "results-duels.json"


@click.group()
def main() -> None:
    """Benchmark pixrelay beside other model servers."""


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--isolated", is_flag=True, hidden=True),
        click.option(
            "--prepare-only", is_flag=True, help="Install, fetch and convert; measure nothing."
        ),
        click.option(
            "--released",
            type=FILE,
            envvar="RELEASED",
            help="The `pixrelay` command of release 0.2.0.",
        ),
        click.option(
            "--calibration",
            type=FOLDER,
            envvar="CALIBRATION",
            help="Photos for the INT8 and optimized folders that build/bench/inputs lacks.",
        ),
        click.option(
            "--duel-seconds",
            type=click.FloatRange(0, 600),
            default=12,
            show_default=True,
            help="How long each side of a duel runs; 0 for no duels.",
        ),
    ):
        command = option(command)
    return command


@main.command("run")
@click.option("--contestants", metavar="A,B", help=f"Default: all of {', '.join(CONTESTANTS)}.")
@click.option("--workloads", metavar="A,B", help=f"Default: all of {', '.join(WORKLOADS)}.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1, 600), help="Length of every window.")
@_shared_options
def run_command(
    contestants: str | None,
    workloads: str | None,
    rounds: int,
    seconds: float | None,
    duel_seconds: float,
    calibration: Path | None,
    released: Path | None,
    prepare_only: bool,
    isolated: bool,
) -> None:
    """Measure, print the tables, and save the results under build/bench."""
    wanted = lineups(_choose(contestants, CONTESTANTS), _choose(workloads, WORKLOADS))
    possible, notes = _possible(wanted, calibration, released)
    plan = Plan(possible, rounds, seconds, duel_seconds)
    if prepare_only:
        _prepare(plan, calibration)
        return
    _isolate(plan, calibration, isolated)
    results = Results(machine.describe(plan), notes)
    path = OUTPUT / time.strftime("results-%Y%m%d-%H%M%S.json")
    Run(plan, results, path).run()
    targets = report.targets_table(results, TARGETS.values())
    print("", report.workload_tables(results), targets, f"Saved as {path}", sep="\n\n")
    if any(one.error for one in (*results.rounds, *results.duels)):
        sys.exit(f"Some rounds were disqualified. The servers' logs are in {OUTPUT / 'logs'}")


@main.command("duels")
@click.argument("names", metavar="TARGET...", nargs=-1, required=True)
@click.option(
    "--peers",
    metavar="A,B",
    default="kserve-alone,litserve,infinity,infinity-replicas,infinity-int8",
    show_default=True,
    help="Those among which the best peer is sought.",
)
@_shared_options
def duels_command(
    names: tuple[str, ...],
    peers: str,
    duel_seconds: float,
    calibration: Path | None,
    released: Path | None,
    prepare_only: bool,
    isolated: bool,
) -> None:
    """Run only these targets' duels, and add them to those that are saved. A miss fails."""
    targets = _choose(",".join(names), {n: t for n, t in TARGETS.items() if t.has_duel})
    others = [each for each in CONTESTANTS.values() if each.kind != "peer"]
    wanted = lineups_for(targets, [*others, *_choose(peers, CONTESTANTS)])
    possible, notes = _possible(wanted, calibration, released)
    plan = Plan(possible, duel_seconds=duel_seconds)
    if not isolated:
        print(*notes, sep="\n", flush=True)
    if prepare_only:
        _prepare(plan, calibration)
        return
    _isolate(plan, calibration, isolated)
    earlier = Results.load(DUELS).duels if DUELS.exists() else []
    results = Results(machine.describe(plan), duels=[*earlier])
    Run(plan, results, DUELS).run()
    new = Results(results.setup, notes, duels=results.duels[len(earlier) :])
    print("", report.targets_table(new, targets), f"Saved in {DUELS}", sep="\n\n")
    found = {target: standing(target, new) for target in targets}
    if failed := [
        t.name for t, one in found.items() if not (one and one.complete) or one.misses(t)
    ]:
        sys.exit(f"Missed or incomplete: {', '.join(failed)}. Logs are in {OUTPUT / 'logs'}")


@main.command("against")
@click.argument("other", type=FILE)
@click.option("--workloads", metavar="A,B", default="resnet18,near-empty", show_default=True)
@click.option("--duel-seconds", type=click.FloatRange(1, 600), default=20, show_default=True)
@click.option("--contestant", type=click.Choice(OURS), default="pixrelay", show_default=True)
@click.option("--calibration", type=FOLDER, envvar="CALIBRATION", help="Photos, for INT8.")
def against_command(
    other: Path, workloads: str, duel_seconds: float, contestant: str, calibration: Path | None
) -> None:
    """Duel with OTHER, the `pixrelay` command of another install, and print the ratios."""
    ours = CONTESTANTS[contestant]
    plan = Plan({workload: [ours] for workload in _choose(workloads, WORKLOADS)})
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
    plan = Plan({WORKLOADS["resnet18"]: _choose(contestants, CONTESTANTS)})
    _isolate(plan, photos, isolated)
    for name, rate in highest_rates(plan.contestants, plan.workloads[0], photos).items():
        print(f"{name:20} {rate:.1f} a second")


@main.command("scaling")
@click.option("--duel-seconds", type=click.FloatRange(1, 600), default=20, show_default=True)
def scaling_command(duel_seconds: float) -> None:
    """Duel two predictors with one, each pinned to a core and sent ready tensors."""
    plan = Plan({WORKLOADS["resnet18"]: [CONTESTANTS["pixrelay-folder"]]})
    _prepare(plan, None)
    print(two_against_one(plan.workloads[0], duel_seconds))


@main.command("report")
@click.argument("file", type=FILE, required=False)
def report_command(file: Path | None) -> None:
    """Write FILE, or the latest results, into bench/README.md and docs/performance.md."""
    file = file or max(OUTPUT.glob("results-*.json"), key=lambda f: f.stat().st_mtime, default=None)
    if file is None:
        sys.exit("There are no results yet: run `python -m bench run` or `duels` first.")
    report.write_docs(Results.load(file), ROOT)
    print(f"Wrote {report.README} and {report.PAGE} from {file}")


def _possible(
    wanted: dict[Workload, list[Contestant]], calibration: Path | None, released: Path | None
) -> tuple[dict[Workload, list[Contestant]], list[str]]:
    """Without the contestants that need an option which was not given, and notes that say so."""
    possible: dict[Workload, list[Contestant]] = {}
    notes = []
    for workload, lineup in wanted.items():
        for each in lineup:
            is_unmade = (
                each.folder in NEEDS_PHOTOS and not workload.model.folder(each.folder).exists()
            )
            if is_unmade and not calibration:
                notes.append(
                    f"{workload.model.name}-{each.folder} was left out: it needs `CALIBRATION`."
                )
            elif each.record_share and not shutil.which("weed"):
                notes.append(f"{each.title} was left out: it needs SeaweedFS's `weed`.")
            elif each.kind == "released" and not released:
                notes.append(f"{each.title} was left out: it needs `RELEASED`.")
            else:
                ready = each.run_by(released.absolute()) if each.kind == "released" else each
                possible.setdefault(workload, []).append(ready)
    return possible, [*dict.fromkeys(notes)]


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
