"""What the contestants are asked to do, and where the files for it are kept."""

from dataclasses import dataclass
from pathlib import Path

from bench import apis
from bench.venvs import ROOT

OUTPUT = ROOT / "build" / "bench"
INPUTS = OUTPUT / "inputs"
CACHE = INPUTS / "cache"  # of pixrelay's conversions
PEER_APPS = ROOT / "bench" / "peers"
PHOTO = ROOT / "examples" / "coffee.jpg"
LARGE_PHOTO = INPUTS / "coffee-12mp.jpg"
SHELF_PHOTO = INPUTS / "shelf-12mp.jpg"
# It fills SigLIP's 64 tokens. Infinity doesn't pad a shorter text, and so gives another vector.
TEXT = ROOT / "bench" / "text.txt"


@dataclass(frozen=True)
class Model:
    name: str  # as bench/peers/common.py knows it
    spec: str  # as pixrelay knows it
    task: str | None = None  # if that needs saying
    min_agreement: float | None = None  # for `pixrelay optimize`, if not its default

    @property
    def weights(self) -> str:
        """What a peer loads."""
        is_a_file = self.spec.startswith(("timm/", "torchvision:"))
        return str(INPUTS / f"{self.name}.pt") if is_a_file else self.spec

    @property
    def is_seeded(self) -> bool:
        """Its weights are made here, and not downloaded."""
        return self.spec.startswith("torchvision:")

    def folder(self, build: str) -> Path:
        """As `pixrelay optimize` writes it."""
        return INPUTS / f"{self.name}-{build}"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: Model
    seconds: float  # of a round's window; 0: it has only a duel
    file: Path = PHOTO  # what each request holds
    connections: int = 8
    finalists: int | None = None  # run only so many peers: the fastest on ResNet-18
    duel_factor: int = 1  # a duel counts whole answers, so a slow model's must be longer
    api: apis.Api | None = None  # in place of each contestant's own
    by_predictors_cpu: bool = False  # its duel divides answers by that time, not by the clock's

    @property
    def answer_file(self) -> Path:
        """Holds the right answer, from the model run directly."""
        return INPUTS / f"{self.model.name}-{self.file.stem}.json"


RESNET18 = Model("resnet18", "timm/resnet18.a1_in1k")
RESNET50 = Model("resnet50", "timm/resnet50.a1_in1k")
# It has no labels, so it would answer with 1,000 logits where the peers give the top 5.
NEAR_EMPTY = Model("near-empty", f"{PEER_APPS / 'common.py'}:near_empty", "classification")
VIT = Model("vit", "google/vit-base-patch16-224", min_agreement=0.95)
DINOV2 = Model("dinov2", "facebook/dinov2-small", "embedding")
DETR = Model("detr", "facebook/detr-resnet-50", "detection", min_agreement=0.95)
FASTER_RCNN = Model("faster-rcnn", "torchvision:fasterrcnn_resnet50_fpn")
SIGLIP = Model("siglip", "google/siglip-base-patch16-224")

# fmt: off
_ALL = (
    Workload("resnet18", "ResNet-18", RESNET18, seconds=4),
    Workload("12mp", "ResNet-18, 12 MP photo", RESNET18, seconds=4, file=LARGE_PHOTO),
    Workload("one-caller", "ResNet-18, one caller", RESNET18, seconds=2, connections=1),
    Workload("recording", "ResNet-18, recording", RESNET18, seconds=0, duel_factor=4),
    Workload("pipeline", "Pipeline, 12 MP photo with 20 boxes", RESNET18, seconds=0,
             file=SHELF_PHOTO, connections=4, duel_factor=2, api=apis.PIPELINE),
    Workload("resnet50", "ResNet-50", RESNET50, seconds=4, finalists=2),
    Workload("near-empty", "Near-empty model", NEAR_EMPTY, seconds=3),
    Workload("crowd", "Near-empty model, 64 connections", NEAR_EMPTY, seconds=0, connections=64,
             by_predictors_cpu=True),
    Workload("vit", "ViT-B/16", VIT, seconds=6, finalists=2),
    Workload("dinov2", "DINOv2-small", DINOV2, seconds=4, finalists=2),
    Workload("detr", "DETR", DETR, seconds=8, connections=4, finalists=2, duel_factor=4),
    Workload("faster-rcnn", "Faster R-CNN", FASTER_RCNN, seconds=0, connections=4, duel_factor=5),
    Workload("siglip-photos", "SigLIP, photos", SIGLIP, seconds=6, api=apis.EMBED_PHOTO),
    Workload("siglip-texts", "SigLIP, texts", SIGLIP, seconds=4, file=TEXT, api=apis.EMBED_TEXT),
)
# fmt: on
WORKLOADS = {workload.name: workload for workload in _ALL}
