"""Results as Markdown, for the terminal and for the marked places of docs/performance.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.chart import chart
from bench.contestants import CONTESTANTS
from bench.results import Results, Row
from bench.targets import TARGETS, Target, standing
from bench.workloads import WORKLOADS

COLUMNS = {
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_ms": "CPU a request, ms",
    "rss_mib": "RSS, MiB",
    "start_s": "Start, s",
}


def write_docs(results: Results, page: Path) -> None:
    picture = page.with_suffix(".svg")
    sections = {
        "chart": f"![Requests a second for each server]({picture.name})",
        "targets": targets_table(results),
        "tables": workload_tables(results),
        "setup": _table(("Item", "In this run"), results.setup.items()),
    }
    text = page.read_text()
    for name, body in sections.items():
        opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
        place = re.search(f"{opening}(.*){closing}", text, re.DOTALL)
        if not place:
            raise SystemExit(f"{page} lacks the markers {opening} and {closing}")
        text = f"{text[: place.start(1)]}\n\n{body}\n\n{text[place.end(1) :]}"
    picture.write_text(chart(results))
    page.write_text(text)


def targets_table(results: Results) -> str:
    header = ("Work", "Against", "Target", "Measured", "Result", "Duel's quarters", "By rounds")
    rows = (_target_cells(target, results) for target in TARGETS)
    table = _table(header, (cells + [""] * (len(header) - len(cells)) for cells in rows))
    return "\n\n".join([table, *results.notes])


def workload_tables(results: Results) -> str:
    header = ("Server", "Requests a second", "Range", *COLUMNS.values())
    parts = []
    for workload in WORKLOADS.values():
        if rows := results.rows(workload.name):
            parts += [f"### {workload.title}", _table(header, map(_cells, rows), numbers=True)]
            parts += [_disqualification(row) for row in rows if row.errors]
    return "\n\n".join(parts)


def _target_cells(target: Target, results: Results) -> list[str]:
    bound = "at least" if target.more_is_better else "at most"
    goal = f"under {target.goal} MiB" if target.rivals is None else f"{bound} {target.goal}x"
    found = standing(target, results)
    if found is None:
        return [target.title, "", goal, "", "not measured"]
    result = "met" if found.met else "**missed**"
    if not found.complete:
        result += ", with rounds disqualified"
    if found.rival is None:
        return [target.title, "", goal, f"{found.value:.0f} MiB", result]
    rival = ("" if target.rivals else "best peer: ") + CONTESTANTS[found.rival].title
    cells = [target.title, rival, goal, f"{found.value:.2f}x", result]
    if found.parts:
        cells += f"{min(found.parts):.2f} to {max(found.parts):.2f}", f"{found.by_rounds:.2f}x"
    return cells


def _cells(row: Row) -> list[str]:
    contestant = CONTESTANTS[row.contestant]
    title = f"**{contestant.title}**" if contestant.kind == "ours" else contestant.title
    if not row.rates:
        return [title, "disqualified", "", *("" for _ in COLUMNS)]
    spread = f"{_number(min(row.rates))} to {_number(max(row.rates))}"
    figures = (_number(row.medians[key]) if key in row.medians else "" for key in COLUMNS)
    return [title, _number(row.medians["rate"]), spread, *figures]


def _disqualification(row: Row) -> str:
    rounds = f"{len(row.errors)} of {len(row.errors) + len(row.rates)} rounds"
    reasons = "; ".join(dict.fromkeys(row.errors))
    return f"{CONTESTANTS[row.contestant].title} was disqualified in {rounds}: {reasons}."


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = False) -> str:
    rule = ["---", *["--:" if numbers else "---"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])
