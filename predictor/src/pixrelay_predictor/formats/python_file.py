"""`FILE.py:CALLABLE`: a module that the user's own code builds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

import torch

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.model.labels import labels_from
from pixrelay.process.user_code import user_file
from pixrelay.settings import Scores
from pixrelay_predictor.formats import TorchModel
from pixrelay_predictor.formats.weights import load_into
from pixrelay_predictor.sources import ModelSource
from pixrelay_predictor.torchscript import restore_jit


def load_python(source: ModelSource) -> TorchModel:
    file, _, function = source.spec.rpartition(":")
    restore_jit()
    with user_file(Path(file)) as code:
        if not callable(build := getattr(code, function, None)):
            raise StartupError(f"{file} defines no function or class {function!r}")
        module = build()
    if not isinstance(module, torch.nn.Module):
        raise StartupError(f"{source.spec} returned {type(module).__name__}, not a torch.nn.Module")
    origins = load_into(module, source.weights)
    labels, recipe = getattr(module, "labels", None), getattr(module, "recipe", None)
    scores = getattr(module, "scores", None)
    if not isinstance(scores, str):  # a layer may have this name
        scores = None
    elif scores not in get_args(Scores):
        raise StartupError(f"the module's scores must be one of {', '.join(get_args(Scores))}")
    stated = ModelInfo(
        source.name,
        inputs=_specs(module, "input_specs"),
        outputs=_specs(module, "output_specs"),
        recipe=None if recipe is None else Recipe.model_validate(recipe),
        labels=None if labels is None else _labels(labels),
        scores=cast(Scores | None, scores),
        origins=origins,
    )
    module.eval()  # it returns None where `train` is overridden without a return
    return TorchModel(module, stated)


def _labels(labels: Any) -> tuple[str, ...]:
    try:
        if isinstance(labels, str | set | frozenset):
            raise ValueError(f"expected names in the model's order, got a {type(labels).__name__}")
        if isinstance(labels, Mapping):
            return labels_from(dict(labels))
        return tuple(map(str, labels))
    except ValueError as error:
        raise StartupError(f"the module's labels: {error}") from None


def _specs(module: torch.nn.Module, attribute: str) -> tuple[TensorSpec, ...]:
    specs = getattr(module, attribute, ())
    if not isinstance(specs, list | tuple) or not all(isinstance(s, TensorSpec) for s in specs):
        raise StartupError(f"the module's {attribute} must be a list of pixrelay.TensorSpec")
    return tuple(specs)
