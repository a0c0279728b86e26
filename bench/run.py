"""The run itself: one model at a time, its contestants taking turns in every round."""

import tempfile
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from statistics import fmean

from bench import processes
from bench.contestants import PORTS_EACH, Contestant
from bench.duel import duel
from bench.load import DisqualifiedError
from bench.results import Duel, Results, Round, Start
from bench.server import Server
from bench.targets import TARGETS, Target, duellists
from bench.workloads import RESNET18, Workload

WARM_UP, FIRST_WARM_UP = 0.5, 1.5


@dataclass(frozen=True)
class Plan:
    contestants: list[Contestant]
    workloads: list[Workload]
    rounds: int
    seconds: float | None  # None: each workload's own
    duel_seconds: float  # for each side; 0: no duels

    def entrants(self, workload: Workload) -> list[Contestant]:
        return [c for c in self.contestants if workload.name in c.workloads]


class Run:
    def __init__(self, plan: Plan, results: Results, path: Path) -> None:
        self._plan, self._results, self._path = plan, results, path
        self._ports = count(10000, PORTS_EACH)
        self._trees: list[processes.ProcessTree] = []

    def run(self) -> None:
        for model, group in groupby(self._plan.workloads, lambda workload: workload.model):
            workloads = list(group)
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    self._contest(workloads, Path(scratch))
                    if model == RESNET18:
                        self._restart_the_quickest(workloads[0], Path(scratch))
                finally:
                    self._end_all()
                    self._results.save(self._path)

    def _contest(self, workloads: list[Workload], scratch: Path) -> None:
        entrants = {workload: self._entrants(workload) for workload in workloads}
        started: dict[str, Server | None] = {}
        for workload in workloads:
            for contestant in entrants[workload]:
                if contestant.name not in started:
                    started[contestant.name] = self._start(contestant, workload, scratch)
        warm = set()
        for number in range(self._plan.rounds):
            for workload in workloads:
                # Reversing the order every round evens out a machine that drifts.
                for contestant in entrants[workload][:: -1 if number % 2 else 1]:
                    if runner := started[contestant.name]:
                        warm_up = WARM_UP if contestant.name in warm else FIRST_WARM_UP
                        warm.add(contestant.name)
                        self._measure(contestant.name, runner, workload, warm_up)
        for workload in workloads if self._plan.duel_seconds else ():
            for target in (target for target in TARGETS if target.workload == workload.name):
                names = duellists(target, self._results)
                if runners := {name: runner for name in names if (runner := started[name])}:
                    self._duel(target, runners, workload)

    def _duel(self, target: Target, runners: dict[str, Server], workload: Workload) -> None:
        seconds = self._plan.duel_seconds * workload.duel_factor
        try:
            outcome = Duel(target.title, duel(runners, workload, seconds))
        except DisqualifiedError as error:
            outcome = Duel(target.title, error=str(error))
        self._results.duels.append(outcome)
        rates = "  ".join(f"{name} {fmean(parts):.1f}" for name, parts in outcome.rates.items())
        print(f"{workload.name:11} {'duel':20} {rates or f'DISQUALIFIED: {outcome.error}'}")

    def _entrants(self, workload: Workload) -> list[Contestant]:
        entrants = self._plan.entrants(workload)
        ranked = [row.contestant for row in self._results.peers("resnet18")]
        if workload.finalists is None or not ranked:
            return entrants
        names = {contestant.name for contestant in entrants}
        finalists = [name for name in ranked if name in names][: workload.finalists]
        return [c for c in entrants if c.kind != "peer" or c.name in finalists]

    def _start(self, contestant: Contestant, workload: Workload, scratch: Path) -> Server | None:
        server = Server(contestant, workload.model, next(self._ports), scratch)
        self._trees.append(server.processes)
        try:
            seconds = server.wait_for_start(workload)
        except DisqualifiedError as error:
            processes.end([server.processes])
            for missed in self._plan.workloads:
                if missed.model == workload.model and missed.name in contestant.workloads:
                    self._record(Round(missed.name, contestant.name, error=f"at start, {error}"))
            return None
        self._results.starts.append(Start(workload.model.name, contestant.name, seconds))
        print(f"{workload.model.name:11} {contestant.name:20} started in {seconds:.1f} s")
        return server

    def _measure(self, name: str, runner: Server, workload: Workload, warm_up: float) -> None:
        try:
            figures = runner.measure(workload, warm_up, self._plan.seconds or workload.seconds)
            self._record(Round(workload.name, name, figures))
        except DisqualifiedError as error:
            self._record(Round(workload.name, name, error=str(error)))

    def _restart_the_quickest(self, workload: Workload, scratch: Path) -> None:
        """Starting everyone every round would take too long, so repeat the starts of the target."""
        if not any(c.name == "pixrelay-folder" for c in self._plan.entrants(workload)):
            return
        peers = [row for row in self._results.peers(workload.name) if row.medians]
        peers.sort(key=lambda row: row.medians["start_s"])
        names = {"pixrelay-folder", *(row.contestant for row in peers[:2])}
        again = [c for c in self._plan.contestants if c.name in names]
        for contestant in again * (self._plan.rounds - 1):
            self._end_all()
            self._start(contestant, workload, scratch)

    def _record(self, one: Round) -> None:
        self._results.rounds.append(one)
        figures = "  ".join(f"{key} {value:.1f}" for key, value in one.figures.items())
        print(f"{one.workload:11} {one.contestant:20} {figures or f'DISQUALIFIED: {one.error}'}")

    def _end_all(self) -> None:
        processes.end(self._trees)
        self._trees.clear()
