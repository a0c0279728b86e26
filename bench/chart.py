"""The headline models' duels as an SVG bar chart, with a panel for each."""

from html import escape
from statistics import fmean

from bench.contestants import CONTESTANTS
from bench.results import Duel, Results
from bench.workloads import WORKLOADS

HEADLINE = ("resnet50", "detr")
WIDTH, LABELS, BARS, LINE = 760, 250, 440, 19
COLOURS = {"ours": "#0969da", "peer": "#8c959f", "tuned": "#d4a72c"}


def chart(results: Results) -> str | None:
    """None unless each headline model has a duel with ours, the tuned server and a peer."""
    duels = {d.workload: d for d in results.duels if {*map(_kind, d.rates)} >= COLOURS.keys()}
    if not duels.keys() >= {*HEADLINE}:
        return None
    shapes, y = [], 0
    for duel in map(duels.__getitem__, HEADLINE):
        y += 2 * LINE
        title = f"{WORKLOADS[duel.workload].title}: requests a second"
        shapes.append(_text(LABELS, y - 6, title, 'font-weight="bold"'))
        bars = _bars(duel)
        for name, rate in bars.items():
            y += LINE
            length = round(BARS * rate / max(bars.values()))
            shapes += [
                _text(LABELS - 8, y, _label(name), 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 12}" width="{length}" height="15"'
                f' fill="{COLOURS[_kind(name)]}"/>',
                _text(LABELS + length + 6, y, f"{rate:.1f}"),
            ]
        y += LINE
        shapes.append(_text(LABELS, y, f"pixrelay {duel.measured_with}", 'fill="#59636e"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}"'
            ' font-family="sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',  # readable on a dark page too
            *shapes,
            "</svg>\n",
        ]
    )


def _bars(duel: Duel) -> dict[str, float]:
    """Fastest first: each of ours, the tuned server at its best setting, and the best peer."""
    names = sorted(duel.rates, key=lambda name: -sum(duel.rates[name]))
    best = {_kind(name): name for name in reversed(names)}.values()
    return {n: fmean(duel.rates[n]) for n in names if _kind(n) == "ours" or n in best}


def _kind(name: str) -> str:
    return CONTESTANTS[name].kind


def _label(name: str) -> str:
    contestant = CONTESTANTS[name]
    return contestant.title if contestant.folder else f"{contestant.title}, FP32"


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
