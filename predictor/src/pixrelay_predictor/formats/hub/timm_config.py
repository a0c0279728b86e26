"""What a timm config.json says of the recipe and the labels. timm need not be installed."""

import math
from contextlib import suppress
from typing import Any

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.labels import labels_by_key


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Old repositories keep everything at the top level; in newer ones the top level wins."""
    about = {**config.get("pretrained_cfg", {}), **config}
    if "labels" in about:  # their old name
        about.setdefault("label_names", about["labels"])
    # The model's arguments win over an input size that was left as the original model had it.
    arguments = config.get("model_args") or {}
    if "input_size" in about:
        depth, *sides = about["input_size"]
        is_free = arguments.get("dynamic_img_size") or arguments.get("strict_img_size") is False
        about["fixed_input_size"] = about.get("fixed_input_size") and not is_free
        if (size := arguments.get("img_size")) and about["fixed_input_size"]:
            sides = size if isinstance(size, list) else [size, size]
        about["input_size"] = (arguments.get("in_chans") or depth, *sides)
    return about


def recipe_of(about: dict[str, Any]) -> Recipe:
    depth, height, width = about["input_size"]
    share = about.get("crop_pct") or 0.875
    scaled = (math.floor(height / share), math.floor(width / share))
    mode = about.get("crop_mode") or "center"
    fields = {
        "size": (height, width),
        "resize": min(scaled) if mode == "center" else scaled,
        "interpolation": about.get("interpolation") or "bicubic",
        "channels": "L" if depth == 1 else "RGB",
        "mean": about["mean"][:depth],
        "std": about["std"][:depth],
    }
    if mode == "border":
        background = [round(255 * value) for value in (list(about["mean"]) * 3)[:3]]
        fields |= {"mode": "pad", "resize": scaled, "background": background}
    return Recipe.model_validate(fields)


def labels_of(about: dict[str, Any]) -> tuple[str, ...] | None:
    if names := about.get("label_names"):
        if isinstance(names, dict):
            names = labels_by_key(names, about["num_classes"])
        descriptions = about.get("label_descriptions")
        descriptions = descriptions if isinstance(descriptions, dict) else {}
        return tuple(str(descriptions.get(name, name)) for name in names)
    with suppress(ImportError):  # an export is then served without ImageNet's names
        from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset(about):
            synonyms = ImageNetInfo(subset).label_descriptions()
            return tuple(text.partition(",")[0] for text in synonyms)
    return None
