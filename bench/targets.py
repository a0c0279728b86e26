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
    judged: bool = True  # False: it only helps to explain another target's figure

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


_PAIR, _UNMETERED = ("kserve-grpc",), ("pixrelay-no-metrics",)
TARGETS = (
    Target("ResNet-18", "resnet18", 1.5),
    Target("ResNet-18, share of the bare work", "resnet18", 0.9, rivals=("bare",)),
    Target("12 MP photo", "12mp", 2),
    Target("Near-empty model", "near-empty", 1.2),
    Target("The same, the photo as the body", "near-empty", 1.2, "pixrelay-raw", judged=False),
    Target("The same, by the skeleton", "near-empty", 1.2, "skeleton", judged=False),
    Target("ResNet-18, INT8", "resnet18", 2.7, "pixrelay-int8"),
    Target("DINOv2-small", "dinov2", 1.2),
    Target("DETR", "detr", 1.8),
    Target("One caller's median latency", "one-caller", 0.8, figure="p50_ms"),
    Target("Start from an optimized folder", "resnet18", 0.3, "pixrelay-folder", "start_s"),
    Target("Memory from that folder", "resnet18", 500, "pixrelay-folder", "rss_mib", None),
    Target("ResNet-18, gRPC hop", "resnet18", 1.7, rivals=_PAIR),
    Target("Near-empty, gRPC hop", "near-empty", 1.5, rivals=_PAIR),
    Target("Near-empty, v2 hop", "near-empty", 10, "pixrelay-v2", rivals=("kserve-v2",)),
    Target(
        "Near-empty, v1 hop",
        "near-empty",
        2.5,
        "pixrelay-v1",
        rivals=("kserve-v1", "kserve-v1-workers"),
    ),
    Target("ResNet-18, metrics on", "resnet18", 0.97, rivals=_UNMETERED),
    Target("Near-empty, metrics on", "near-empty", 0.97, rivals=_UNMETERED),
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
