"""The project's targets for speed, and how a run stands against them."""

from dataclasses import dataclass, field

from bench.results import Duel, Results, Row


@dataclass(frozen=True)
class Target:
    title: str
    workload: str
    goal: float
    ours: str = "pixrelay"
    figure: str = "rate"  # more is better only for the rate
    # Compared with the best of these. Empty: of all peers. None: the goal is an amount.
    rivals: tuple[str, ...] | None = ()

    @property
    def more_is_better(self) -> bool:
        return self.figure == "rate"


@dataclass(frozen=True)
class Standing:
    value: float
    rival: str | None
    met: bool
    complete: bool  # no round of ours or of a rival was disqualified
    by_rounds: float | None = None  # the ratio of the medians, which `value` is without a duel
    parts: list[float] = field(default_factory=list)  # the ratio in each part of the duel


_UINT8, _INT8, _TUNED = "pixrelay-uint8", "pixrelay-int8", ("tuned", "tuned-batches")
TARGETS = (
    Target("ResNet-18", "resnet18", 1.5),
    Target("ResNet-18, FP32", "resnet18", 1.25, _UINT8, rivals=_TUNED),
    Target("ResNet-18, INT8", "resnet18", 1.15, _INT8, rivals=("tuned-int8", "tuned-int8-batches")),
    Target("12 MP photo", "12mp", 1.1, _UINT8, rivals=_TUNED),
    Target("Near-empty model", "near-empty", 1.2, _UINT8),
    Target("ViT-B/16, INT8 against FP32, with VNNI", "vit", 3, _INT8),
    Target("DINOv2-small", "dinov2", 1.2),
    Target("DETR", "detr", 1.8),
    Target("One caller's median latency", "one-caller", 0.8, figure="p50_ms"),
    Target("Start from an optimized folder", "resnet18", 0.3, "pixrelay-folder", "start_s"),
    Target("Memory from an INT8 folder", "resnet18", 350, _INT8, "rss_mib", None),
)


def duellists(target: Target, results: Results) -> list[str]:
    """Ours and its two best rivals, since the rounds may have ranked those wrongly."""
    rivals = [row.contestant for row in _rivals(target, results) if row.medians]
    is_rate = target.figure == "rate"
    return [target.ours, *rivals[:2]] if is_rate and rivals and _ours(target, results) else []


def standing(target: Target, results: Results) -> Standing | None:
    """None when the run lacks one of the two sides."""
    if (ours := _ours(target, results)) is None:
        return None

    def figure(row: Row) -> float:
        return row.medians[target.figure]

    if target.rivals is None:
        return Standing(figure(ours), None, figure(ours) < target.goal, not ours.errors)
    rivals = _rivals(target, results)
    measured = [row for row in rivals if row.medians]
    if not measured:
        return None
    best = max(measured, key=figure) if target.more_is_better else min(measured, key=figure)
    rival, ratio = best.contestant, figure(ours) / figure(best)
    duel = next((duel for duel in results.duels if duel.target == target.title), Duel(target.title))
    by_rounds, parts = ratio, []
    if rates := duel.rates:
        rival = max(rates.keys() - {target.ours}, key=lambda name: sum(rates[name]))
        ratio = sum(rates[target.ours]) / sum(rates[rival])
        pairs = zip(rates[target.ours], rates[rival], strict=True)
        parts = [own / other for own, other in pairs if other]
    met = ratio >= target.goal if target.more_is_better else ratio <= target.goal
    complete = not duel.error and not any(row.errors for row in [ours, *rivals])
    return Standing(ratio, rival, met, complete, by_rounds, parts)


def _ours(target: Target, results: Results) -> Row | None:
    rows = results.rows(target.workload)
    return next((row for row in rows if row.contestant == target.ours and row.medians), None)


def _rivals(target: Target, results: Results) -> list[Row]:
    """Fastest first."""
    if target.rivals == ():
        return results.peers(target.workload)
    return [row for row in results.rows(target.workload) if row.contestant in (target.rivals or ())]
