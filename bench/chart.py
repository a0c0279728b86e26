"""Requests a second as an SVG bar chart, with a panel for each workload under load."""

from html import escape

from bench.contestants import CONTESTANTS
from bench.results import Results
from bench.workloads import WORKLOADS

WIDTH, LABELS, BARS, LINE = 760, 290, 410, 19
COLOURS = {"ours": "#0969da", "peer": "#8c959f", "tuned": "#d4a72c"}


def chart(results: Results) -> str:
    shapes, y = [], 0
    for workload in WORKLOADS.values():
        rows = [row for row in results.rows(workload.name) if row.rates]
        if not rows or workload.connections == 1:
            continue
        y += 2 * LINE
        title = f"{workload.title}: requests a second"
        shapes.append(_text(LABELS, y - 6, title, 'font-weight="bold"'))
        for row in rows:
            y += LINE
            contestant, rate = CONTESTANTS[row.contestant], row.medians["rate"]
            length = round(BARS * rate / rows[0].medians["rate"])
            shapes += [
                _text(LABELS - 8, y, contestant.title.replace("`", ""), 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 12}" width="{length}" height="15"'
                f' fill="{COLOURS[contestant.kind]}"/>',
                _text(LABELS + length + 6, y, f"{rate:.1f}"),
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}"'
            ' font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',  # readable on a dark page too
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
