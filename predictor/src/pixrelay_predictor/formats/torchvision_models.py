"""`torchvision:NAME`, with the recipe and labels of its default weights."""

import difflib
import re
from dataclasses import replace
from typing import Any
from urllib.error import URLError

import torch
from torchvision import models

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config import Weights
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.formats import TorchModel
from pixrelay_predictor.formats.checkpoints import read_checkpoint
from pixrelay_predictor.formats.weights import find_weights, load_weights
from pixrelay_predictor.sources import ModelSource

_SIDE_HEAD = re.compile(r"\b(aux\d|AuxLogits)\.")


def load_torchvision(source: ModelSource) -> TorchModel:
    name = source.spec.partition(":")[2].lower()
    classifiers = models.list_models(models)
    if name not in classifiers:
        close = difflib.get_close_matches(name, classifiers) or ["resnet50"]
        raise StartupError(f"torchvision has no classifier {name!r}; try {', '.join(close)}")
    default = models.get_model_weights(name).DEFAULT
    transform = default.transforms()
    origins = dict.fromkeys(("recipe", "labels"), f"torchvision's {default}")
    if source.weights:
        module, taken = _fine_tuned(name, source.weights, transform.crop_size)
        origins |= taken
    else:
        try:
            # Fetched here first so that the file is known to hold nothing but weights.
            default.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except URLError as error:
            raise StartupError(
                f"can't download {default.url} ({error.reason}); pass the file as --weights"
            ) from None
        module = models.get_model(name, weights=default)
    recipe = Recipe(
        size=(transform.crop_size[0], transform.crop_size[-1]),
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )
    labels = None if source.embeds else tuple(default.meta["categories"])
    if source.embeds:
        del origins["labels"]
        _take_head_off(module)
    else:
        origins["head"] = "torchvision's"
    stated = ModelInfo(source.name, recipe=recipe, labels=labels, origins=origins)
    return TorchModel(module.eval(), stated)


def _take_head_off(module: torch.nn.Module) -> None:
    *_, (name, head) = (part for part in module.named_modules() if hasattr(part[1], "weight"))
    if not isinstance(head, torch.nn.Linear):
        raise StartupError("its head is a convolution, with no vector before it; use FILE.py")
    module.set_submodule(name, torch.nn.Identity())


def _fine_tuned(
    name: str, weights: Weights, crop: list[int]
) -> tuple[torch.nn.Module, dict[str, str]]:
    checkpoint = read_checkpoint(weights.file)
    options: dict[str, Any] = {}
    origins = {}
    if name in ("googlenet", "inception_v3"):
        # No weight shows this. It is on for the published weights, and off in a new model.
        transforms = weights.transform_input is not False
        reason = "as for the published weights; a model trained from scratch needs false"
        said = reason if weights.transform_input is None else "--config"
        origins["transform_input"] = f"{str(transforms).lower()}: {said}"
        options = {"transform_input": transforms, "aux_logits": False, "init_weights": False}
        # The side heads serve training only.
        checkpoint.values = {k: v for k, v in checkpoint.values.items() if not _SIDE_HEAD.search(k)}
    elif name.startswith("vit_"):
        options = {"image_size": crop[0]}
    module: torch.nn.Module = models.get_model(name, **options)
    found = find_weights(checkpoint, module, weights)
    if name.startswith("mnasnet"):  # it insists on a version, which many files have lost
        found = replace(found, versions={"": {"version": 2}} | found.versions)
    # Every classifier ends in its head, whose last parameter has one row for each class.
    key, parameter = list(module.named_parameters())[-1]
    if key in found.state and len(found.state[key]) != len(parameter):
        module = models.get_model(name, num_classes=len(found.state[key]), **options)
    load_weights(module, found)
    return module, origins | found.origins
