"""Builds torchvision's classifiers, detectors and segmenters, for their weights or the user's."""

import difflib
import hashlib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from torchvision import models

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts
from pixrelay_predictor.analysis.torch_labels import with_proved_labels
from pixrelay_predictor.formats.torchvision.batch_norms import with_its_epsilon
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.checkpoints import Checkpoint, read_checkpoint
from pixrelay_predictor.pytorch.weights import Found, find_weights, load_weights, noted
from pixrelay_predictor.spec import ModelSpec, Weights

_SIDE_HEAD = re.compile(r"\b(aux\d|AuxLogits|aux_classifier)\.")
_CLASS_HEAD = re.compile(r"classifi|cls_score")
_KEYPOINT_HEAD = "roi_heads.keypoint_predictor.kps_score_lowres.bias"
_MOST_OBLONG = 4  # torchvision sets no limit, so a thin strip could use up all memory


def load_torchvision(name: str, spec: ModelSpec) -> TorchModel:
    detectors, segmenters = map(models.list_models, (models.detection, models.segmentation))
    if name not in (known := [*models.list_models(models), *detectors, *segmenters]):
        close = ", ".join(difflib.get_close_matches(name, known) or ["resnet50"])
        raise StartupError(
            f"torchvision has no classifier, detector or segmenter {name!r}; try {close}"
        )
    published = spec.weights and _published_as(spec.weights.file, name)
    default = published or models.get_model_weights(name).DEFAULT
    transform, labels = default.transforms(), tuple(default.meta["categories"])
    is_classifier = name not in (*detectors, *segmenters)
    found = None
    if not spec.weights:
        module, classes = _published(name, default), len(labels)
    elif is_classifier:
        module, classes, found = _fine_tuned(name, spec.weights, transform.crop_size, published)
    else:
        module, classes, found = _spatial_fine_tuned(name, spec.weights, len(labels))
        found = with_its_epsilon(module, name, found, spec.weights, published)
    # A head is often retrained at its old size. So fine-tuned weights keep the default labels only
    # in a classifier, where `with_proved_labels` can check them.
    is_tuned = bool(spec.weights and not published)
    may_have_labels = classes == len(labels) and (is_classifier or not is_tuned)
    stated: dict[str, Any] = {"labels": labels} if may_have_labels else {}
    if is_classifier and spec.wants_features:
        _take_head_off(module)
        stated = {"recipe": _classifier_recipe(transform)}
    elif is_classifier:
        stated |= {"recipe": _classifier_recipe(transform), "has_classifier_head": True}
    elif name in segmenters:  # a detector's own transform gives its recipe
        module.aux_classifier = None  # it serves training only
        (side,) = transform.resize_size
        size = side, _MOST_OBLONG * side
        recipe = Recipe(mode="fit", size=size, mean=transform.mean, std=transform.std)
        stated |= {"task": "segmentation", "recipe": recipe}
    facts = Facts().decided(f"torchvision's {default}", **stated)
    facts = noted(facts, found, spec.overrides) if found else facts
    facts = with_proved_labels(facts, module) if is_tuned else facts
    return TorchModel(module.eval(), facts, from_library=True)


def _classifier_recipe(transform: Any) -> Recipe:
    return Recipe(
        size=(transform.crop_size[0], transform.crop_size[-1]),
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )


def _published_as(file: Path, name: str) -> Any:
    """Which of torchvision's own weights the file is, if any. Each has its own recipe.

    The names of torchvision's files end in the start of their hash. The user's own file name proves
    nothing, as fine-tuned weights may have been saved over the download.
    """
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    for weights in models.get_model_weights(name):
        if digest.startswith(Path(weights.url).stem.rpartition("-")[2]):
            return weights
    return None


def _published(name: str, default: Any) -> Any:
    try:
        # Fetched here first so that the file is known to hold nothing but weights.
        default.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except URLError as error:
        raise StartupError(
            f"can't download {default.url} ({error.reason}); pass the file as --weights"
        ) from None
    return models.get_model(name, weights=default)


def _without_side_heads(checkpoint: Checkpoint) -> Checkpoint:
    """Drops the auxiliary heads, which are used only in training."""
    values = {key: value for key, value in checkpoint.values.items() if not _SIDE_HEAD.search(key)}
    return replace(checkpoint, values=values)


def _spatial_fine_tuned(name: str, weights: Weights, classes: int) -> tuple[Any, int, Found]:
    """Returns the module, its number of classes, and the weights that were loaded."""
    checkpoint = _without_side_heads(read_checkpoint(weights.file))
    build = partial(models.get_model, name, weights_backbone=None)  # or that would be downloaded
    found = find_weights(checkpoint, module := build(num_classes=classes), weights)
    # A head has the same number of rows for each class.
    for key, parameter in module.named_parameters():
        stored = found.state.get(key, parameter)
        if _CLASS_HEAD.search(key) and len(stored) != len(parameter):
            classes = max(1, classes * len(stored) // len(parameter))
            module = build(num_classes=classes)
            break
    points = found.state.get(_KEYPOINT_HEAD)
    if name.startswith("keypointrcnn") and points is not None:
        module = build(num_classes=classes, num_keypoints=len(points))
    load_weights(module, found)
    return module, classes, found


def _take_head_off(module: torch.nn.Module) -> None:
    *_, (name, head) = (part for part in module.named_modules() if hasattr(part[1], "weight"))
    if not isinstance(head, torch.nn.Linear):
        raise StartupError("its head is a convolution, with no vector before it; use FILE.py")
    module.set_submodule(name, torch.nn.Identity())


def _fine_tuned(
    name: str, weights: Weights, crop: list[int], published: Any
) -> tuple[Any, int, Found]:
    checkpoint = read_checkpoint(weights.file)
    options: dict[str, Any] = {}
    origins = {}
    if name in ("googlenet", "inception_v3"):
        # The weights don't record this. It is on for the published ones, and off in a new model.
        if weights.transform_input is None and not published:
            raise StartupError(
                "its weights don't record transform_input, which changes its answers. In a file "
                "for --config, state transform_input: true if it was fine-tuned from the published "
                "weights, or false if it was trained from scratch"
            )
        transforms = weights.transform_input is not False
        said = f"as for {published}" if weights.transform_input is None else "--config"
        origins = {"transform_input": str(transforms).lower(), "transform_input_reason": said}
        options = {"transform_input": transforms, "aux_logits": False, "init_weights": False}
        checkpoint = _without_side_heads(checkpoint)
    elif name.startswith("vit_"):
        options = {"image_size": crop[0]}
    module: torch.nn.Module = models.get_model(name, **options)
    found = find_weights(checkpoint, module, weights)
    if name.startswith("mnasnet"):  # it insists on a version, which many files have lost
        found = replace(found, versions={"": {"version": 2}} | found.versions)
    # Every classifier ends in its head, whose last parameter has one row for each class.
    key, parameter = list(module.named_parameters())[-1]
    if (classes := len(found.state.get(key, parameter))) != len(parameter):
        module = models.get_model(name, num_classes=classes, **options)
    load_weights(module, found)
    return module, classes, replace(found, origins=origins | found.origins)
