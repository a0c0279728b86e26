"""What the user says about a model (--config and its flags), laid over what it states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import Section, TensorKeys, explain, read_config
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.model.labels import labels_from, read_labels
from pixrelay.settings import DescriptionSettings, ModelSettings
from pixrelay.tensors import FLOATS

_OF_TENSORS = ("inputs", "outputs", "recipe")
# As YOLO's trainers prepare a photo.
_LETTERBOX = {"mode": "pad", "background": 114, "antialias": False}
_SIDE, _YOLO_SIDE = 224, 640  # for a free size


@dataclass(frozen=True)
class Weights:
    """A user's file of weights for one model, and how to load it."""

    file: Path
    key: str | None = None
    transform_input: bool | None = None  # an argument of two of torchvision's models


def weights_for(name: str, settings: ModelSettings) -> Weights | None:
    said: dict[str, Any] = {}
    for section in _sections(name, settings):
        if section.keys.weights:
            said["file"], where = section.path(section.keys.weights), section.file
        about = {"key": section.keys.weights_key, "transform_input": section.keys.transform_input}
        said |= {key: value for key, value in about.items() if value is not None}
    flags = {"file": settings.weights, "key": settings.weights_key}
    said |= {key: value for key, value in flags.items() if value}
    if not said:
        return None
    if "file" not in said:
        what = "--weights-key" if "key" in said else "transform_input"
        raise StartupError(f"{what} needs --weights, or weights in the config file")
    if not said["file"].is_file():
        raise StartupError(f"{where}: weights: there is no file {said['file']}")
    return Weights(**said)


def hook_for(name: str, settings: DescriptionSettings) -> Path | None:
    """The file of the Preprocess class that the config gives this model."""
    for section in reversed(_sections(name, settings)):
        if section.keys.preprocess:
            if not (file := section.path(section.keys.preprocess)).is_file():
                raise StartupError(f"{section.file}: preprocess: there is no file {file}")
            return file
    return None


def has_hooks(settings: DescriptionSettings) -> bool:
    return any(hook_for(name, settings) for name in ("", *section_names(settings)))


def section_names(settings: DescriptionSettings) -> list[str]:
    return list(read_config(settings.config).models) if settings.config else []


def asked_of(name: str, settings: DescriptionSettings) -> ModelInfo:
    """Only the task and labels that the user gives a model, which may decide how it is built."""
    unsaid = dict.fromkeys(_OF_TENSORS)
    bare = [s._replace(keys=s.keys.model_copy(update=unsaid)) for s in _sections(name, settings)]
    return _overlaid(ModelInfo(name), bare, settings)


def describe(info: ModelInfo, settings: DescriptionSettings) -> ModelInfo:
    """`info` with the user's settings over it, and defaults for what nobody stated."""
    info = overlay(info, settings)
    recipe: Recipe | None = info.recipe or default_recipe(info)
    if problem := info.recipe_problem:
        if not info.inputs:
            boxes = "For boxes, give --task detection. " * ("detector" in info.origins)
            raise StartupError(
                f"{problem}. {boxes}In a file for --config, state a recipe, or state inputs and "
                "send tensors, as a hook does"
            )
        recipe, info = None, info.noting(recipe=f"images are refused, as {problem}")
    inputs = info.inputs or (TensorSpec("FP32", (-1, *(recipe or Recipe()).free_shape)),)
    return replace(
        info, recipe=recipe, inputs=_named(inputs, "input"), outputs=_named(info.outputs, "output")
    )


def default_recipe(info: ModelInfo) -> Recipe | None:
    """ImageNet's, fitted to the input. Boxes and masks need the whole photo, so it has no crop."""
    is_yolo = (info.box_layout or "").startswith("yolo")
    recipe = _recipe_for(info.inputs, _YOLO_SIDE if is_yolo else _SIDE)
    if recipe and is_yolo:
        return recipe.updated(_LETTERBOX | {"mean": 0, "std": 1})
    return recipe.updated({"mode": "squash"}) if recipe and info.is_spatial else recipe


def overlay(info: ModelInfo, settings: DescriptionSettings) -> ModelInfo:
    """`info` with the user's settings over it."""
    overlaid = _overlaid(info, _sections(info.name, settings), settings)
    has_head = info.task == "classification" or info.labels or "head" in info.origins
    if has_head and info.task != overlaid.task == "embedding":
        raise StartupError(
            f"{info.name} gives the scores of classes, which are no embedding; give --task "
            "embedding to what loads or optimizes the original model, or take its head off"
        )
    counts = len(overlaid.labels or ()), len(info.labels or ())
    if overlaid.task == info.task == "detection" and counts[1] not in (0, counts[0]):
        raise StartupError("there are {} labels, but the model has {} classes".format(*counts))
    return overlaid


def _overlaid(info: ModelInfo, sections: list[Section], settings: DescriptionSettings) -> ModelInfo:
    chosen = _chosen(info, sections, settings)  # first, since the default recipe depends on them
    is_new = chosen.is_spatial and not info.is_spatial
    info = replace(chosen, recipe=_uncropped(info, chosen)) if is_new else chosen
    for section in sections:
        try:
            info = _apply(section, info)
        except (ValueError, OSError) as error:
            raise StartupError(f"{section.file}: {explain(error)}") from None
    if settings.labels:
        info = _labelled(info, read_labels(settings.labels), "--labels")
    return _chosen(info, sections, settings)  # and last, since labels only imply a task


def _uncropped(before: ModelInfo, spatial: ModelInfo) -> Recipe | None:
    """A classifier's default recipe gives way to the task's, but for levels of the model's own."""
    recipe, old, new = before.recipe, default_recipe(before), default_recipe(spatial)
    if not (recipe and old and new):
        return recipe
    own = {name: value for name, value in recipe if value != getattr(old, name)}
    return new.updated(own) if own.keys() <= {"scale", "mean", "std"} else recipe


def _chosen(info: ModelInfo, sections: list[Section], settings: DescriptionSettings) -> ModelInfo:
    if any(section.keys.box_layout for section in sections):
        info = info.decided("it has a box_layout", task="detection")
    for key in ("task", "scores", "box_layout", "nms_iou"):
        for origin, said in (*((s.origin, s.keys) for s in sections), (f"--{key}", settings)):
            if (value := getattr(said, key, None)) is not None:
                info = info.decided(origin, **{key: value})
    return info


def _sections(name: str, settings: DescriptionSettings) -> list[Section]:
    """Those about this model. The later wins."""
    if not (file := settings.config):
        return [*settings.own_sections]
    config = read_config(file)
    said = [config, config.models[name]] if name in config.models else [config]
    return [*(Section(keys, file) for keys in said), *settings.own_sections]


def _labelled(info: ModelInfo, labels: tuple[str, ...], origin: str) -> ModelInfo:
    info = info.decided(origin, labels=labels)
    return info if info.is_spatial else info.decided("it has labels", task="classification")


def check_sections(settings: DescriptionSettings, names: Sequence[str]) -> None:
    """A section under a misspelt name would otherwise be ignored."""
    for name in section_names(settings):
        if name not in names:
            raise StartupError(
                f"{settings.config}: models.{name}: no such model; there is {', '.join(names)}"
            )


def _apply(section: Section, info: ModelInfo) -> ModelInfo:
    keys, folder = section.keys, section.file.parent
    if (labels := keys.labels) is not None:
        names = read_labels(folder / labels) if isinstance(labels, str) else labels_from(labels)
        info = _labelled(info, names, section.origin)
    if keys.inputs is not None:
        inputs = _specs(keys.inputs, info.inputs, folder, "input")
        info = replace(info, inputs=inputs, recipe=_refitted(info, inputs))
    if keys.outputs is not None:
        info = replace(info, outputs=_specs(keys.outputs, info.outputs, folder, "output"))
    if keys.recipe is not None:
        recipe = (info.recipe or default_recipe(info) or Recipe()).updated(keys.recipe)
        over = f", over {info.origins['recipe']}" if "recipe" in info.origins else ""
        info = replace(info, recipe_problem="").decided(section.origin + over, recipe=recipe)
        if info.inputs and not _takes(first := info.inputs[0], recipe):
            made = list(recipe.free_shape)
            if keys.inputs:
                raise ValueError(f"the recipe makes {made}, but the input is {first}")
            resized = replace(first, shape=(*first.shape[:-3], *made))
            info = replace(info, inputs=(resized, *info.inputs[1:]))
    return info


def _refitted(info: ModelInfo, inputs: tuple[TensorSpec, ...]) -> Recipe | None:
    """The model's recipe, for other inputs. None leaves it to the default."""
    if not (info.recipe and inputs) or _takes(inputs[0], info.recipe):
        return info.recipe if inputs else None
    if inputs[0].dtype not in FLOATS or not (sized := _recipe_for(inputs, _SIDE)):
        return None
    mode = "squash" if info.recipe.varies else info.recipe.mode
    fitted: dict[str, Any] = {"mode": mode, "size": sized.size, "layout": sized.layout}
    if len(sized.channels) != len(info.recipe.channels):
        fitted["channels"] = sized.channels
    return info.recipe.updated(fitted)


def _specs(
    written: list[TensorKeys], stated: Sequence[TensorSpec], folder: Path, role: str
) -> tuple[TensorSpec, ...]:
    """Each written tensor, completed from the model's of its name, or else at its position."""
    stated = _named(stated, role)
    known = {spec.name: spec for spec in stated}
    by_name = all(tensor.name in known for tensor in written)
    specs = []
    for index, tensor in enumerate(written):
        own = known[str(tensor.name)] if by_name else next(iter(stated[index:]), None)
        try:
            specs.append(_spec(tensor, own, folder))
        except (ValueError, OSError) as error:
            raise ValueError(f"{role}s.{index}: {error}") from None
    names = [spec.name for spec in _named(specs, role)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two {role}s are called {twice[0]}")
    if role == "input":  # the model takes them all, in its own order
        changed = {spec.name: spec for spec in specs}
        specs = [*(known | changed).values()] if by_name else [*specs, *stated[len(specs) :]]
    return _named(specs, role)


def _spec(tensor: TensorKeys, own: TensorSpec | None, folder: Path) -> TensorSpec:
    fields = tensor.model_dump(exclude_none=True, exclude={"sample"})
    if isinstance(tensor.sample, str):
        if not isinstance(array := np.load(folder / tensor.sample), np.ndarray):
            raise ValueError(f"{tensor.sample} must hold one array, as numpy.save writes it")
        sampled = TensorSpec.from_sample(array)
        fields = {"dtype": sampled.dtype, "shape": sampled.shape} | fields
    elif tensor.sample is not None:  # text does not say how wide a number is, so only the shape
        fields = {"shape": TensorSpec.from_sample(tensor.sample).shape} | fields
    if own:
        return replace(own, **fields)
    if "shape" not in fields:
        raise ValueError("give a shape or a sample")
    return TensorSpec(**{"dtype": "FP32", **fields})


def _named(specs: Sequence[TensorSpec], role: str) -> tuple[TensorSpec, ...]:
    return tuple(replace(s, name=s.name or f"{role}-{index}") for index, s in enumerate(specs))


def _takes(spec: TensorSpec, recipe: Recipe) -> bool:
    return len(spec.shape) in (3, 4) and all(
        wanted in (-1, size)
        for wanted, size in zip(spec.shape[-3:], recipe.free_shape, strict=True)
    )


def _recipe_for(inputs: Sequence[TensorSpec], free_side: int) -> Recipe | None:
    """ImageNet's recipe fitted to a lone input that is shaped like images."""
    inputs = inputs or [TensorSpec("FP32", (-1, 3, -1, -1))]
    if len(inputs) != 1 or inputs[0].dtype not in {*FLOATS, "UINT8"}:
        return None
    match inputs[0].shape:
        case [_, 1 | 3 as depth, height, width] | [3 as depth, height, width]:
            layout = "CHW"
        case [_, height, width, 1 | 3 as depth]:
            layout = "HWC"
        case _:
            return None
    size = [free_side if side == -1 else side for side in (height, width)]
    if 0 in size:
        return None
    fitted: dict[str, Any] = {
        "size": size,
        "layout": layout,
        "channels": "L" if depth == 1 else "RGB",
    }
    if inputs[0].dtype == "UINT8":  # the model normalises by itself
        fitted |= {"scale": 1, "mean": 0, "std": 1}
    return Recipe().updated(fitted)
