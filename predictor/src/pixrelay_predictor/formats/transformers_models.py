"""Hugging Face transformers vision models, with the recipe of their image processor."""

from pathlib import Path
from typing import Any

import torch
import transformers

# The top-level name is a stand-in in some releases, whenever an optional backend is missing.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.info import ModelInfo
from pixrelay.settings import ModelSettings
from pixrelay_predictor.formats import TorchModel
from pixrelay_predictor.formats.hub import Repository

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_LOCAL_AND_NO_CODE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class Vision(torch.nn.Module):
    """Gives a classifier's logits, a two-tower model's embedding, or every named tensor."""

    def __init__(self, model: Any, is_classifier: bool) -> None:
        super().__init__()
        self.model = model
        self.is_classifier = is_classifier

    def forward(self, images: torch.Tensor) -> Any:
        if self.is_classifier:
            return self.model(pixel_values=images).logits
        if hasattr(self.model, "get_image_features"):
            features = self.model.get_image_features(pixel_values=images)
            return {"image_embeds": getattr(features, "pooler_output", features)}
        outputs = self.model(pixel_values=images)
        return {key: value for key, value in outputs.items() if isinstance(value, torch.Tensor)}


def load_transformers(name: str, repository: Repository, settings: ModelSettings) -> TorchModel:
    if settings.weights:
        raise StartupError("--weights does not apply to transformers; use save_pretrained's folder")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    architecture = (repository.config.get("architectures") or ["AutoModel"])[0]
    builder: Any = getattr(transformers, architecture, transformers.AutoModel)
    model, report = builder.from_pretrained(
        repository.folder,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        **_LOCAL_AND_NO_CODE,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise StartupError(f"the weights lack {len(missing)} of {architecture}'s: {missing[0]}")
    is_classifier = "ForImageClassification" in architecture
    labels = None
    if is_classifier:
        names = model.config.id2label
        labels = tuple(str(names[index]) for index in sorted(names))
        if len(labels) == 1000 and labels[0].startswith("tench,"):  # ImageNet's lists of synonyms
            labels = tuple(label.partition(",")[0] for label in labels)
    recipe = recipe_of(repository.folder, getattr(model.config, "num_channels", 3))
    if recipe is None and not settings.config:
        raise StartupError(
            "its image processor gives no fixed size; state a recipe and pass it as --config"
        )
    stated = ModelInfo(name, recipe=recipe, labels=labels)
    return TorchModel(Vision(model, is_classifier).eval(), stated)


def recipe_of(folder: Path, depth: int) -> Recipe | None:
    # The processor, not its file: its class supplies the defaults that the file leaves out.
    load: Any = AutoImageProcessor.from_pretrained
    processor = load(folder, **_LOCAL_AND_NO_CODE)
    about = processor.to_dict()
    geometry = _geometry(about, type(processor).__name__)
    if geometry is None:
        return None
    normalizes = about.get("do_normalize")
    mean = _per_channel(about["image_mean"] if normalizes else 0, depth)
    std = _per_channel(about["image_std"] if normalizes else 1, depth)
    if about.get("rescale_offset"):  # EfficientNet's processor subtracts 1 after scaling
        mean = [value + 1 for value in mean]
    if about.get("include_top"):  # and then divides by the deviation a second time
        std = [a * b for a, b in zip(std, _per_channel(about["image_std"], depth), strict=True)]
    colours = "BGR" if about.get("do_flip_channel_order") else "RGB"
    return Recipe.model_validate(
        {
            **geometry,
            "rounding": "down",
            "interpolation": _PILLOW_FILTERS[int(about.get("resample", 2))],
            "channels": "L" if depth == 1 else colours,
            "scale": about.get("rescale_factor", 1 / 255) if about.get("do_rescale") else 1,
            "mean": mean,
            "std": std,
        }
    )


def _geometry(about: dict[str, Any], processor: str) -> dict[str, Any] | None:
    size, crop = about.get("size") or {}, about.get("crop_size") or {}
    edge, share = size.get("shortest_edge"), about.get("crop_pct")
    exact = (size["height"], size["width"]) if size.get("height") else None
    if processor.startswith("ConvNext") and edge:  # also ResNet's: crops below 384, else squashes
        if edge >= 384:
            return {"size": (edge, edge), "mode": "squash"}
        return {"size": (edge, edge), "resize": int(edge / (share or 0.875))}
    if edge and processor.startswith("Levit"):
        edge = int(edge * 256 / 224)
    elif edge and share:
        edge = int(edge / share)
    if about.get("do_center_crop") and crop.get("height") and (edge or exact):
        cropped: dict[str, Any] = {"size": (crop["height"], crop["width"]), "resize": edge or exact}
        pads = (edge or size["height"]) < crop["height"]  # it fills a larger crop with black
        return cropped | ({"background": (0, 0, 0)} if pads else {})
    return {"size": exact, "mode": "squash"} if exact else None


def _per_channel(value: Any, depth: int) -> list[float]:
    return list(value)[:depth] if isinstance(value, list | tuple) else [value] * depth
