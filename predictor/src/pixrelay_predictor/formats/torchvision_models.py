"""`torchvision:NAME`, with the recipe and labels of its default weights."""

import difflib
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from torchvision import models

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.formats import TorchModel
from pixrelay_predictor.formats.weights import StateDict, load_weights, read_weights, unwrapped
from pixrelay_predictor.sources import ModelSource


def load_torchvision(source: ModelSource, weights: Path | None) -> TorchModel:
    name = source.spec.partition(":")[2].lower()
    classifiers = models.list_models(models)
    if name not in classifiers:
        close = difflib.get_close_matches(name, classifiers) or ["resnet50"]
        raise StartupError(f"torchvision has no classifier {name!r}; try {', '.join(close)}")
    default = models.get_model_weights(name).DEFAULT
    transform = default.transforms()
    if weights:
        module = _fine_tuned(name, read_weights(weights), weights, transform.crop_size)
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
    labels = tuple(default.meta["categories"])
    return TorchModel(module.eval(), ModelInfo(source.name, recipe=recipe, labels=labels))


def _fine_tuned(name: str, state: StateDict, path: Path, crop: list[int]) -> torch.nn.Module:
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        # Their published weights expect this input transform. The side heads serve training only.
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
        state = {key: value for key, value in state.items() if "aux" not in key.lower()}
    elif name.startswith("vit_"):
        options = {"image_size": crop[0]}
    module: torch.nn.Module = models.get_model(name, **options)
    state = unwrapped(state, module)
    # Every classifier ends in its head, whose last parameter has one row for each class.
    key, parameter = list(module.named_parameters())[-1]
    if key in state and len(state[key]) != len(parameter):
        module = models.get_model(name, num_classes=len(state[key]), **options)
    load_weights(module, state, path)
    return module
