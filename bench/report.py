"""Results as Markdown, for the terminal and for the marked places of two pages.

A table of targets keeps each row that the results lack, since every row says what measured it.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.chart import chart
from bench.contestants import CONTESTANTS
from bench.results import Results, Row
from bench.targets import TARGETS, Standing, Target, standing
from bench.workloads import WORKLOADS

README, PAGE, PICTURE = "bench/README.md", "docs/performance.md", "docs/performance.svg"
HEADLINE = (
    *("resnet50", "resnet50-int8", "resnet50-tuned", "detr", "detr-optimized", "detr-tuned"),
    *("faster-rcnn", "vit-optimized", "dinov2-optimized"),
    *("siglip-photos", "siglip-photos-optimized", "siglip-photos-int8"),
    *("siglip-texts", "siglip-texts-optimized"),
)
COLUMNS = {
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_ms": "CPU a request, ms",
    "rss_mib": "RSS, MiB",
    "start_s": "Start, s",
}


def write_docs(results: Results, root: Path) -> None:
    readme, page = (root / README).read_text(), (root / PAGE).read_text()
    places = {"targets": targets_table(results, TARGETS.values(), _place(readme, "targets")[1])}
    if results.rounds:
        places["tables"] = workload_tables(results)
        places["setup"] = _table(("Item", "In the rounds"), results.setup.items())
    (root / README).write_text(_with_places(readme, places))
    headline = _headline_table(results, _place(page, "headline")[1])
    (root / PAGE).write_text(_with_places(page, {"headline": headline}))
    if picture := chart(results):
        (root / PICTURE).write_text(picture)


def _place(text: str, name: str) -> re.Match[str]:
    opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
    if place := re.search(f"{opening}(.*){closing}", text, re.DOTALL):
        return place
    raise SystemExit(f"a page lacks the markers {opening} and {closing}")


def _with_places(text: str, places: dict[str, str]) -> str:
    for name, body in places.items():
        start, end = _place(text, name).span(1)
        text = f"{text[:start]}\n\n{body}\n\n{text[end:]}"
    return text


def _rows_in(table: str) -> list[list[str]]:
    lines = (line for line in table.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def targets_table(results: Results, targets: Iterable[Target], earlier: str = "") -> str:
    header = (
        "Name",
        "Work",
        "Against",
        "Target",
        "Measured",
        "Result",
        "Quarters",
        "Measured with",
    )
    kept, rows = {cells[0]: cells for cells in _rows_in(earlier)}, []
    for target in targets:
        name, found = f"`{target.name}`", standing(target, results)
        unmeasured = [
            name,
            target.title,
            _against(target),
            _goal(target),
            "",
            "not measured",
            "",
            "",
        ]
        was_measured = name in kept and kept[name][-1]
        if found:
            rows.append([name, target.title, *_target_cells(target, found)])
        else:
            rows.append(kept[name] if was_measured else unmeasured)
    return "\n\n".join([_table(header, rows), *results.notes])


def _headline_table(results: Results, earlier: str) -> str:
    header = ("Work", "Against", "Photos or texts a second", "Ratio", "Measured with")
    kept, rows = {(cells[0], cells[1]): cells for cells in _rows_in(earlier)}, []
    for target in map(TARGETS.__getitem__, HEADLINE):
        key = target.title, _against(target)
        if found := standing(target, results):
            rates = f"{_number(found.ours)} against {_number(found.theirs)}"
            rows.append([*key, rates, f"{found.value:.2f}x", found.measured_with])
        elif key in kept:
            rows.append(kept[key])
    return _table(header, rows)


def workload_tables(results: Results) -> str:
    header = ("Server", "Requests a second", "Range", *COLUMNS.values())
    parts = []
    for workload in WORKLOADS.values():
        if rows := results.rows(workload.name):
            parts += [f"### {workload.title}", f"Measured with {results.measured_with}."]
            parts += [_table(header, map(_cells, rows), numbers=True)]
            parts += [_disqualification(row) for row in rows if row.errors]
    return "\n\n".join(parts)


def _against(target: Target) -> str:
    if target.rivals is None:
        return ""
    if not target.rivals:
        return "Best peer"
    first = CONTESTANTS[target.rivals[0]]
    return "Tuned server" if first.kind == "tuned" else first.title


def _goal(target: Target) -> str:
    if target.goal is None:
        return "none"
    bound = "at least" if target.more_is_better else "at most"
    return f"under {target.goal} MiB" if target.rivals is None else f"{bound} {target.goal}x"


def _target_cells(target: Target, found: Standing) -> list[str]:
    verdicts = [] if target.goal is None else ["**missed**" if found.misses(target) else "met"]
    result = ", ".join(verdicts + ([] if found.complete else ["with some disqualified"]))
    if found.rival is None:
        return ["", _goal(target), f"{found.value:.0f} MiB", result, "", found.measured_with]
    measured = f"{found.value:.2f}x ({_number(found.ours)} against {_number(found.theirs)})"
    quarters = f"{min(found.parts):.2f} to {max(found.parts):.2f}" if found.parts else ""
    rival = CONTESTANTS[found.rival].title
    return [rival, _goal(target), measured, result, quarters, found.measured_with]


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
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 3 else 2}f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = False) -> str:
    rule = ["---", *["--:" if numbers else "---"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])
