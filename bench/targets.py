"""The project's targets for speed, and how a run stands against them."""

from dataclasses import dataclass

from bench.results import Results, Row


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


_PAIR, _UNMETERED = ("kserve-grpc",), ("pixrelay-no-metrics",)
TARGETS = (
    Target("ResNet-18", "resnet18", 1.5),
    Target("ResNet-18, share of the bare work", "resnet18", 0.9, rivals=("bare",)),
    Target("12 MP photo", "12mp", 2),
    Target("Near-empty model", "near-empty", 1.2),
    Target("ResNet-18, INT8", "resnet18", 2.7, "pixrelay-int8"),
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


def standing(target: Target, results: Results) -> Standing | None:
    """None when the run lacks one of the two sides."""
    rows = results.rows(target.workload)
    ours = next((row for row in rows if row.contestant == target.ours and row.medians), None)
    if ours is None:
        return None

    def figure(row: Row) -> float:
        return row.medians[target.figure]

    if target.rivals is None:
        return Standing(figure(ours), None, figure(ours) < target.goal, not ours.errors)
    named = [row for row in rows if row.contestant in target.rivals]
    rivals = named if target.rivals else results.peers(target.workload)
    measured = [row for row in rivals if row.medians]
    if not measured:
        return None
    best = max(measured, key=figure) if target.more_is_better else min(measured, key=figure)
    ratio = figure(ours) / figure(best)
    met = ratio >= target.goal if target.more_is_better else ratio <= target.goal
    return Standing(ratio, best.contestant, met, not any(row.errors for row in [ours, *rivals]))
