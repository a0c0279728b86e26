"""The model and preprocessing that every peer shares, so that only the serving layer differs.

Settings come as variables: MODEL, WEIGHTS (a state dict, or a hub model's name), PORT, WORKERS,
BATCH and OMP_NUM_THREADS.
"""

import io
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from PIL import Image
from torchvision import models, transforms

Classifier = Callable[[torch.Tensor], torch.Tensor]


def env(name, default):
    return type(default)(os.environ.get(name, default))


MODEL, WEIGHTS = env("MODEL", "resnet18"), env("WEIGHTS", "")
PORT, WORKERS, BATCH = env("PORT", 8080), env("WORKERS", 1), env("BATCH", 1)

IMAGENET = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
VIT = transforms.Compose(
    [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)


HUB = {"dinov2": "facebook/dinov2-small", "detr": "facebook/detr-resnet-50"}


@cache
def processor(model):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(HUB[model])


def transform(image, model=MODEL):
    image = image if image.mode == "RGB" else image.convert("RGB")
    if model in HUB:
        return processor(model)(image, return_tensors="pt")["pixel_values"][0]
    return (VIT if model == "vit" else IMAGENET)(image)


def to_tensor(data: bytes, model: str = MODEL) -> torch.Tensor:
    return transform(Image.open(io.BytesIO(data)), model)


def near_empty():
    """So little work that only the cost of serving is left."""
    torch.manual_seed(0)
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000)
    module = torch.nn.Sequential(*layers).eval()
    module.recipe = {}  # ImageNet's, for pixrelay; the release that it duels has no --recipe
    return module


class Vit(torch.nn.Module):
    def __init__(self, source):
        from transformers import ViTForImageClassification

        super().__init__()
        self.model = ViTForImageClassification.from_pretrained(source)

    def forward(self, batch):
        return self.model(batch).logits


def load_model(model: str = MODEL, weights: str = WEIGHTS) -> Classifier:
    if model == "near-empty":
        return near_empty()
    if model == "vit":
        return Vit(weights).eval()
    if model in HUB:
        from transformers import AutoModel, AutoModelForObjectDetection

        builder = AutoModelForObjectDetection if model == "detr" else AutoModel
        return builder.from_pretrained(weights).eval()
    module = models.get_model(model)
    module.load_state_dict(torch.load(weights))
    return module.eval()


def top5(model: Classifier, batch: torch.Tensor, name: str = MODEL) -> tuple[Any, Any]:
    """Scores and classes, each an N x 5 numpy array. An embedder's scores are its whole vector."""
    with torch.inference_mode():
        outputs = model(batch)
        if name == "detr":
            sizes = [batch.shape[2:]] * len(batch)
            found = processor(name).post_process_object_detection(outputs, 0.0, sizes)
            scores, best = torch.stack([each["scores"] for each in found]).topk(5)
            classes = torch.stack([each["labels"] for each in found]).gather(1, best)
        elif name == "dinov2":
            scores = torch.nn.functional.normalize(outputs.pooler_output)
            classes = scores.topk(5).indices
        else:
            scores, classes = outputs.softmax(1).topk(5)
    return scores.numpy(), classes.numpy()


def rows(scores, classes):
    pairs = zip(scores.tolist(), classes.tolist(), strict=True)
    return [{"classes": c, "scores": s} for s, c in pairs]
