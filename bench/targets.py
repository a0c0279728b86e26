"""The project's targets for speed, and how a run stands against them."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from bench.contestants import CONTESTANTS
from bench.results import Duel, Results, Row
from bench.workloads import WORKLOADS


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    workload: str
    goal: float | None  # None: it is measured only for comparison
    ours: str = "pixrelay"
    # Compared with the best of these. Empty: of all peers. None: the goal is an amount.
    rivals: tuple[str, ...] | None = ()
    figure: str = "rate"  # any other comes from the rounds

    @property
    def has_duel(self) -> bool:
        return self.figure == "rate"

    @property
    def more_is_better(self) -> bool:
        return self.has_duel and not WORKLOADS[self.workload].by_predictors_cpu

    def is_rival(self, name: str) -> bool:
        return (
            name in self.rivals
            if self.rivals
            else self.rivals == () and CONTESTANTS[name].kind == "peer"
        )


@dataclass(frozen=True)
class Standing:
    ours: float  # the figure itself
    measured_with: str
    complete: bool  # neither ours nor a rival was disqualified
    rival: str | None = None
    theirs: float = 1
    parts: list[float] = field(default_factory=list)  # the ratio in each part of the duel

    @property
    def value(self) -> float:
        return self.ours / self.theirs

    def misses(self, target: Target) -> bool:
        if target.goal is None:
            return False
        return self.value < target.goal if target.more_is_better else self.value > target.goal


_HAS_BF16 = "bf16" in Path("/proc/cpuinfo").read_text()
_UINT8, _INT8, _BEST = "pixrelay-uint8", "pixrelay-int8", "pixrelay-optimized"
_TUNED, _TUNED_INT8 = ("tuned", "tuned-batches"), ("tuned-int8", "tuned-int8-batches")
_INFINITY = "infinity", "infinity-replicas"
# fmt: off
_ALL = (
    Target("resnet50", "ResNet-50, FP32", "resnet50", None),
    Target("resnet50-int8", "ResNet-50, INT8", "resnet50", None, _INT8),
    Target("resnet50-tuned", "ResNet-50, INT8", "resnet50", 0.9, _INT8, _TUNED_INT8),
    Target("detr", "DETR, FP32", "detr", 1.8),
    Target("detr-optimized", "DETR, optimized", "detr", 7.5 if _HAS_BF16 else 6, _BEST),
    Target("detr-tuned", "DETR, optimized", "detr", None, _BEST, ("tuned-optimized",)),
    Target("faster-rcnn", "Faster R-CNN, FP32", "faster-rcnn", 1.6, rivals=("pixrelay-torch",)),
    Target("vit-optimized", "ViT-B/16, optimized", "vit", 5, _BEST),
    Target("dinov2", "DINOv2-small, FP32", "dinov2", 1.2),
    Target("dinov2-optimized", "DINOv2-small, optimized", "dinov2", 4.5 if _HAS_BF16 else None,
           _BEST),
    Target("siglip-photos", "SigLIP, photos, FP32", "siglip-photos", 1.5, rivals=_INFINITY),
    Target("siglip-texts", "SigLIP, texts, FP32", "siglip-texts", 1.5, rivals=_INFINITY),
    Target("siglip-photos-optimized", "SigLIP, photos, optimized", "siglip-photos", 3, _BEST,
           _INFINITY),
    Target("siglip-texts-optimized", "SigLIP, texts, optimized", "siglip-texts", 3, _BEST,
           _INFINITY),
    Target("siglip-photos-int8", "SigLIP, photos, optimized", "siglip-photos", None, _BEST,
           ("infinity-int8",)),
    Target("resnet18", "ResNet-18, FP32", "resnet18", 1.5),
    Target("resnet18-tuned", "ResNet-18, FP32 folder", "resnet18", 1.1, "pixrelay-folder", _TUNED),
    Target("resnet18-int8", "ResNet-18, INT8", "resnet18", 0.85, _INT8, _TUNED_INT8),
    Target("predictor-alone", "ResNet-18, INT8, the predictor alone", "resnet18", 0.95,
           "predictor-int8", _TUNED_INT8),
    Target("record", "ResNet-18, 1% recorded to SeaweedFS", "recording", 0.98,
           "pixrelay-record", ("pixrelay",)),
    Target("record-all", "ResNet-18, all recorded to SeaweedFS", "recording", 0.93,
           "pixrelay-record-all", ("pixrelay",)),
    Target("predictor-cpu", "The predictor's CPU time for a photo, 64 connections", "crowd", 0.5,
           "pair", ("released-pair",)),
    Target("pipeline", "Pipeline to ResNet-18, FP32", "pipeline", 1.5, "pipeline",
           ("cropping-client",)),
    Target("pipeline-int8", "Pipeline to ResNet-18, INT8", "pipeline", 1.5, "pipeline-int8",
           ("cropping-client-int8",)),
    Target("12mp", "12 MP photo, UINT8 hop", "12mp", 1.1, _UINT8, _TUNED),
    Target("near-empty", "Near-empty model, UINT8 hop", "near-empty", 1.2, _UINT8),
    Target("one-caller", "One caller's median latency", "one-caller", 0.8, figure="p50_ms"),
    Target("start", "Start from an FP32 folder", "resnet18", 0.3, "pixrelay-folder",
           figure="start_s"),
    Target("memory", "Memory from an INT8 folder", "resnet18", 350, _INT8, None, "rss_mib"),
)
# fmt: on
TARGETS = {target.name: target for target in _ALL}


def duellists(target: Target, entrants: list[str], results: Results) -> list[str]:
    """Ours and its rivals. After rounds, only the best two, which those may have ranked wrongly."""
    ranked = [row.contestant for row in results.rows(target.workload) if row.medians]
    rivals = [*filter(target.is_rival, ranked)][:2] or [*filter(target.is_rival, entrants)]
    return [target.ours, *rivals] if target.has_duel and rivals and target.ours in entrants else []


def standing(target: Target, results: Results) -> Standing | None:
    """By its latest duel, if it has duels. None when the results lack one of the sides."""
    rows = results.rows(target.workload)
    rows = [row for row in rows if row.contestant == target.ours or target.is_rival(row.contestant)]
    complete = not any(row.errors for row in rows)
    if not target.has_duel:
        return _by_rounds(target, rows, results.measured_with, complete)
    for duel in reversed(results.duels):
        answered = [name for name, parts in duel.rates.items() if any(parts)]
        has_both = target.ours in answered and any(map(target.is_rival, answered))
        if duel.workload == target.workload and has_both:
            return _by_duel(target, duel, complete and not duel.error)
    return None


def _by_duel(target: Target, duel: Duel, complete: bool) -> Standing:
    def figure(rate: float) -> float:
        return rate if target.more_is_better else 1000 / rate  # milliseconds for each answer

    rival = max(filter(target.is_rival, duel.rates), key=lambda name: sum(duel.rates[name]))
    ours, theirs = duel.rates[target.ours], duel.rates[rival]
    parts = [figure(a) / figure(b) for a, b in zip(ours, theirs, strict=True) if a and b]
    ours, theirs = figure(fmean(ours)), figure(fmean(theirs))
    return Standing(ours, duel.measured_with, complete, rival, theirs, parts)


def _by_rounds(
    target: Target, rows: list[Row], measured_with: str, complete: bool
) -> Standing | None:
    figures = {row.contestant: row.medians[target.figure] for row in rows if row.medians}
    if (ours := figures.pop(target.ours, None)) is None:
        return None
    if target.rivals is None:
        return Standing(ours, measured_with, complete)
    rival = min(figures, key=figures.__getitem__, default=None)
    return Standing(ours, measured_with, complete, rival, figures[rival]) if rival else None
