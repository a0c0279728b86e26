"""The run itself: one model at a time, its contestants taking turns in every round."""

import tempfile
from collections.abc import Iterable, Sequence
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
from bench.workloads import RESNET18, WORKLOADS, Workload

WARM_UP, FIRST_WARM_UP = 0.5, 1.5


@dataclass(frozen=True)
class Plan:
    lineups: dict[Workload, list[Contestant]]
    rounds: int = 0
    seconds: float | None = None  # None: each workload's own
    duel_seconds: float = 0  # for each side; 0: no duels

    @property
    def workloads(self) -> list[Workload]:
        return [*self.lineups]

    @property
    def contestants(self) -> list[Contestant]:
        return [*{c.name: c for lineup in self.lineups.values() for c in lineup}.values()]


def lineups(
    contestants: Sequence[Contestant], workloads: Iterable[Workload]
) -> dict[Workload, list[Contestant]]:
    """Each contestant on each workload that it runs."""
    found = {w: [c for c in contestants if w.name in c.workloads] for w in workloads}
    return {workload: lineup for workload, lineup in found.items() if lineup}


def lineups_for(
    targets: Sequence[Target], contestants: Sequence[Contestant]
) -> dict[Workload, list[Contestant]]:
    """Only those that the targets compare."""

    def is_compared(name: str, workload: Workload) -> bool:
        own = (target for target in targets if target.workload == workload.name)
        return any(name == target.ours or target.is_rival(name) for target in own)

    everyone = lineups(contestants, WORKLOADS.values())
    found = {w: [c for c in lineup if is_compared(c.name, w)] for w, lineup in everyone.items()}
    return {workload: lineup for workload, lineup in found.items() if len(lineup) > 1}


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
                    if model == RESNET18 and self._plan.rounds:
                        self._restart_the_quickest(workloads[0], Path(scratch))
                finally:
                    self._end_all()
                    self._results.save(self._path)

    def _contest(self, workloads: list[Workload], scratch: Path) -> None:
        entrants = {workload: self._entrants(workload) for workload in workloads}
        first_tasks = {c.name: (c, w) for w in reversed(workloads) for c in entrants[w]}.values()
        launched = ((self._launch(c, w, scratch), c, w) for c, w in first_tasks)
        # Only rounds time a start, so without them all start at once.
        launched = launched if self._plan.rounds else [*launched]
        started = {c.name: self._started(server, c, w) for server, c, w in launched}
        warm = set()
        for number in range(self._plan.rounds):
            for workload in (workload for workload in workloads if workload.seconds):
                # Reversing the order every round evens out a machine that drifts.
                for contestant in entrants[workload][:: -1 if number % 2 else 1]:
                    if runner := started[contestant.name]:
                        warm_up = WARM_UP if contestant.name in warm else FIRST_WARM_UP
                        warm.add(contestant.name)
                        self._measure(contestant.name, runner, workload, warm_up)
        for workload in workloads if self._plan.duel_seconds else ():
            self._duel(workload, {c.name: started[c.name] for c in entrants[workload]})

    def _duel(self, workload: Workload, entrants: dict[str, Server | None]) -> None:
        """One duel serves all the targets of a workload."""
        runners = {name: server for name, server in entrants.items() if server}
        targets = [target for target in TARGETS.values() if target.workload == workload.name]
        names = [name for t in targets for name in duellists(t, [*runners], self._results)]
        absent = ", ".join(name for name in entrants if name not in runners)
        rates, problem = {}, f"{absent} did not start" if absent else None
        if not (names or problem):
            return
        seconds = self._plan.duel_seconds * workload.duel_factor
        try:
            rates = duel({name: runners[name] for name in names}, workload, seconds)
        except DisqualifiedError as error:
            problem = str(error)
        self._results.duels.append(Duel(workload.name, self._results.measured_with, rates, problem))
        self._results.save(self._path)
        figures = [f"{name} {fmean(parts):.2f}" for name, parts in rates.items()]
        figures += [f"DISQUALIFIED: {problem}"] if problem else []
        print(f"{workload.name:13} {'duel':20} {'  '.join(figures)}")

    def _entrants(self, workload: Workload) -> list[Contestant]:
        entrants = self._plan.lineups[workload]
        ranked = [row.contestant for row in self._results.peers("resnet18")]
        if workload.finalists is None or not ranked:
            return entrants
        names = {contestant.name for contestant in entrants}
        finalists = [name for name in ranked if name in names][: workload.finalists]
        return [c for c in entrants if c.kind != "peer" or c.name in finalists]

    def _launch(self, contestant: Contestant, workload: Workload, scratch: Path) -> Server:
        server = Server(contestant, workload.model, next(self._ports), scratch)
        self._trees.append(server.processes)
        return server

    def _started(self, server: Server, contestant: Contestant, workload: Workload) -> Server | None:
        model = workload.model
        try:
            seconds = server.wait_for_start(workload)
        except DisqualifiedError as error:
            processes.end([server.processes])
            print(f"{model.name:13} {contestant.name:20} DISQUALIFIED at start: {error}")
            for missed in self._plan.workloads if self._plan.rounds else ():
                if missed.model == model and missed.name in contestant.workloads:
                    self._results.rounds.append(
                        Round(missed.name, contestant.name, error=f"at start, {error}")
                    )
            return None
        if self._plan.rounds:
            self._results.starts.append(Start(model.name, contestant.name, seconds))
        print(f"{model.name:13} {contestant.name:20} started in {seconds:.1f} s")
        return server

    def _measure(self, name: str, runner: Server, workload: Workload, warm_up: float) -> None:
        try:
            figures = runner.measure(workload, warm_up, self._plan.seconds or workload.seconds)
            self._record(Round(workload.name, name, figures))
        except DisqualifiedError as error:
            self._record(Round(workload.name, name, error=str(error)))

    def _restart_the_quickest(self, workload: Workload, scratch: Path) -> None:
        """Starting everyone every round would take too long, so repeat the starts of the target."""
        if not any(c.name == "pixrelay-folder" for c in self._plan.lineups[workload]):
            return
        peers = [row for row in self._results.peers(workload.name) if row.medians]
        peers.sort(key=lambda row: row.medians["start_s"])
        names = {"pixrelay-folder", *(row.contestant for row in peers[:2])}
        again = [c for c in self._plan.contestants if c.name in names]
        for contestant in again * (self._plan.rounds - 1):
            self._end_all()
            self._started(self._launch(contestant, workload, scratch), contestant, workload)

    def _record(self, one: Round) -> None:
        self._results.rounds.append(one)
        figures = "  ".join(f"{key} {value:.1f}" for key, value in one.figures.items())
        print(f"{one.workload:13} {one.contestant:20} {figures or f'DISQUALIFIED: {one.error}'}")

    def _end_all(self) -> None:
        processes.end(self._trees)
        self._trees.clear()
