"""What the contestants are asked to do, and where the files for it are kept."""

from dataclasses import dataclass
from pathlib import Path

from bench.venvs import ROOT

OUTPUT = ROOT / "build" / "bench"
INPUTS = OUTPUT / "inputs"
CACHE = INPUTS / "cache"  # of pixrelay's conversions
PEER_APPS = ROOT / "bench" / "peers"
PHOTO = ROOT / "examples" / "coffee.jpg"
LARGE_PHOTO = INPUTS / "coffee-12mp.jpg"


@dataclass(frozen=True)
class Model:
    name: str  # as bench/peers/common.py knows it
    spec: str  # as pixrelay knows it
    task: str | None = None  # if that needs saying

    @property
    def weights(self) -> str:
        """What a peer loads."""
        return str(INPUTS / f"{self.name}.pt") if self.spec.startswith("timm/") else self.spec

    def folder(self, precision: str) -> Path:
        """As `pixrelay optimize` writes it."""
        return INPUTS / f"{self.name}-{precision}"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: Model
    seconds: float
    photo: Path = PHOTO
    connections: int = 8
    finalists: int | None = None  # run only so many peers: the fastest on ResNet-18
    duel_factor: int = 1  # a duel counts whole answers, so a slow model's must be longer

    @property
    def top_class_file(self) -> Path:
        """Holds the right answer, from the model run directly."""
        return INPUTS / f"{self.model.name}-{self.photo.stem}.class"


RESNET18 = Model("resnet18", "timm/resnet18.a1_in1k")
# It has no labels, so it would answer with 1,000 logits where the peers give the top 5.
NEAR_EMPTY = Model("near-empty", f"{PEER_APPS / 'common.py'}:near_empty", "classification")
VIT = Model("vit", "google/vit-base-patch16-224")
DINOV2 = Model("dinov2", "facebook/dinov2-small", "embedding")
DETR = Model("detr", "facebook/detr-resnet-50", "detection")

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("resnet18", "ResNet-18", RESNET18, seconds=4),
        Workload("12mp", "ResNet-18, 12 MP photo", RESNET18, seconds=4, photo=LARGE_PHOTO),
        Workload("one-caller", "ResNet-18, one caller", RESNET18, seconds=2, connections=1),
        Workload("near-empty", "Near-empty model", NEAR_EMPTY, seconds=3),
        Workload("vit", "ViT-B/16", VIT, seconds=6, finalists=2),
        Workload("dinov2", "DINOv2-small", DINOV2, seconds=4, finalists=2),
        Workload("detr", "DETR", DETR, seconds=8, connections=4, finalists=2, duel_factor=4),
    )
}
