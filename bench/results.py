"""What a run measured, as it is saved, and the medians that the report is made from."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from bench.contestants import CONTESTANTS
from bench.workloads import WORKLOADS

VERSION = 2


@dataclass(frozen=True)
class Round:
    workload: str
    contestant: str
    figures: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Start:
    model: str
    contestant: str
    seconds: float


@dataclass(frozen=True)
class Duel:
    workload: str
    measured_with: str  # the release and the processor
    rates: dict[str, list[float]] = field(default_factory=dict)  # by contestant, in each part
    error: str | None = None  # with rates, it names the contestants that were left out


@dataclass(frozen=True)
class Row:
    """One contestant on one workload."""

    contestant: str
    medians: dict[str, float]  # empty when no round stands
    rates: list[float]
    errors: list[str]


@dataclass
class Results:
    setup: dict[str, str]
    notes: list[str] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    duels: list[Duel] = field(default_factory=list)

    @property
    def measured_with(self) -> str:
        return f"{self.setup['Release']} on {self.setup['Processor']}"

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        if saved.get("version") != VERSION:
            raise SystemExit(f"{path} doesn't hold benchmark results of version {VERSION}")
        rounds = [Round(**one) for one in saved["rounds"]]
        starts = [Start(**one) for one in saved["starts"]]
        duels = [Duel(**one) for one in saved["duels"]]
        return cls(saved["setup"], saved["notes"], rounds, starts, duels)

    def rows(self, workload: str) -> list[Row]:
        """Fastest first."""
        grouped = defaultdict(list)
        for one in self.rounds:
            if one.workload == workload:
                grouped[one.contestant].append(one)
        model = WORKLOADS[workload].model.name
        rows = [self._row(name, model, rounds) for name, rounds in grouped.items()]
        return sorted(rows, key=lambda row: -row.medians.get("rate", 0))

    def peers(self, workload: str) -> list[Row]:
        return [row for row in self.rows(workload) if CONTESTANTS[row.contestant].kind == "peer"]

    def _row(self, name: str, model: str, rounds: list[Round]) -> Row:
        good = [one.figures for one in rounds if not one.error]
        medians = {key: median(figures[key] for figures in good) for key in (good or [{}])[0]}
        starts = [s.seconds for s in self.starts if (s.model, s.contestant) == (model, name)]
        if good and starts:
            medians["start_s"] = median(starts)
        errors = [one.error for one in rounds if one.error]
        return Row(name, medians, [figures["rate"] for figures in good], errors)
