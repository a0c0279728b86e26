"""What the user says about a model (--config and its flags), laid over what it states."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.model.labels import labels_from, read_labels, read_text
from pixrelay.settings import BoxLayout, DescriptionSettings, ModelSettings, Scores, TaskName
from pixrelay.tensors import FLOATS

FORMAT_VERSION = 1
_OF_TENSORS = ("inputs", "outputs", "recipe")
# As YOLO's trainers prepare a photo.
_LETTERBOX = {"mode": "pad", "background": 114, "antialias": False}
_SIDE, _YOLO_SIDE = 224, 640  # for a free size
_IN_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Tensor(_Section):
    name: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    sample: list[Any] | str | None = None  # a batch, or the name of a .npy file
    enforce_dtype: bool | None = None
    enforce_shape: bool | None = None


class _Model(_Section):
    task: Annotated[TaskName | None, _IN_ANY_CASE] = None
    scores: Annotated[Scores | None, _IN_ANY_CASE] = None
    labels: Any = None  # names, a map, or the name of a file
    recipe: dict[str, Any] | None = None
    inputs: list[_Tensor] | None = None
    outputs: list[_Tensor] | None = None
    box_layout: Annotated[BoxLayout | None, _IN_ANY_CASE] = None
    nms_iou: Annotated[float, Field(ge=0, le=1)] | None = None
    preprocess: Path | None = None
    weights: Path | None = None
    weights_key: str | None = None
    transform_input: bool | None = None


class _Config(_Model):
    version: Literal["1"] = "1"
    models: dict[str, _Model] = {}


@dataclass(frozen=True)
class Weights:
    """A user's file of weights for one model, and how to load it."""

    file: Path
    key: str | None = None
    transform_input: bool | None = None  # an argument of two of torchvision's models


def weights_for(name: str, settings: ModelSettings) -> Weights | None:
    said: dict[str, Any] = {}
    for section in _sections(name, settings):
        if section.weights and settings.config:
            said["file"] = settings.config.parent / section.weights.expanduser()
        about = {"key": section.weights_key, "transform_input": section.transform_input}
        said |= {key: value for key, value in about.items() if value is not None}
    flags = {"file": settings.weights, "key": settings.weights_key}
    said |= {key: value for key, value in flags.items() if value}
    if not said:
        return None
    if "file" not in said:
        what = "--weights-key" if "key" in said else "transform_input"
        raise StartupError(f"{what} needs --weights, or weights in the config file")
    if not said["file"].is_file():
        raise StartupError(f"{settings.config}: weights: there is no file {said['file']}")
    return Weights(**said)


def hook_for(name: str, settings: DescriptionSettings) -> Path | None:
    """The file of the Preprocess class that the config gives this model."""
    files = [section.preprocess for section in _sections(name, settings) if section.preprocess]
    if not (files and settings.config):
        return None
    if not (file := settings.config.parent / files[-1].expanduser()).is_file():
        raise StartupError(f"{settings.config}: preprocess: there is no file {file}")
    return file


def has_hooks(settings: DescriptionSettings) -> bool:
    return any(hook_for(name, settings) for name in ("", *section_names(settings)))


def states_fixed_recipe(name: str, settings: DescriptionSettings) -> bool:
    said = [section.recipe for section in _sections(name, settings) if section.recipe is not None]
    return bool(said) and all(str(recipe.get("mode")).lower() != "fit" for recipe in said)


def section_names(settings: DescriptionSettings) -> list[str]:
    return list(_read_config(settings.config).models) if settings.config else []


def asked_of(name: str, settings: DescriptionSettings) -> ModelInfo:
    """Only the task and labels that the user gives a model, which may decide how it is built."""
    bare = [s.model_copy(update=dict.fromkeys(_OF_TENSORS)) for s in _sections(name, settings)]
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


def _overlaid(info: ModelInfo, sections: list[_Model], settings: DescriptionSettings) -> ModelInfo:
    chosen = _chosen(info, sections, settings)  # first, since the default recipe depends on them
    is_new = chosen.is_spatial and not info.is_spatial
    info = replace(chosen, recipe=_uncropped(info, chosen)) if is_new else chosen
    if settings.config:
        try:
            for section in sections:
                info = _apply(section, info, settings.config.parent)
        except (ValueError, OSError) as error:
            raise StartupError(f"{settings.config}: {_explain(error)}") from None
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


def _chosen(info: ModelInfo, sections: list[_Model], settings: DescriptionSettings) -> ModelInfo:
    if any(section.box_layout for section in sections):
        info = info.decided("it has a box_layout", task="detection")
    for key in ("task", "scores", "box_layout", "nms_iou"):
        for origin, said in (*(("--config", s) for s in sections), (f"--{key}", settings)):
            if (value := getattr(said, key, None)) is not None:
                info = info.decided(origin, **{key: value})
    return info


def _sections(name: str, settings: DescriptionSettings) -> list[_Model]:
    """Those about this model. The later wins."""
    if not settings.config:
        return []
    config = _read_config(settings.config)
    return [config, config.models[name]] if name in config.models else [config]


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


@cache
def _read_config(path: Path) -> _Config:
    import yaml  # most starts have no config file

    class Loader(yaml.SafeLoader):
        """Reads every scalar but null as text: the label `no` or `007` stays as it was written."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            keys = Counter(str(key.value) for key, _ in node.value)
            if twice := [key for key, count in keys.items() if count > 1]:
                raise yaml.MarkedYAMLError(None, None, f"{twice[0]} is set twice", node.start_mark)
            return super().construct_mapping(node, deep)

    for kind in ("bool", "int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    try:
        document = yaml.load(read_text(path), Loader) or {}
        version = document.get("version", "1") if isinstance(document, dict) else "1"
        if version != str(FORMAT_VERSION):
            raise ValueError(f"version {version} is unknown; this release reads {FORMAT_VERSION}")
        return _Config.model_validate(document)
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or (
            "recipe" if error.title == Recipe.__name__ else "top level"
        )
        plainer = {"extra_forbidden": "unknown key", "model_type": "expected keys and values"}
        return f"{where}: {plainer.get(first['type'], first['msg'])}"
    return " ".join(str(error).replace('in "<unicode string>", ', "at ").split())


def _apply(section: _Model, info: ModelInfo, folder: Path) -> ModelInfo:
    if section.labels is not None:
        labels = section.labels
        names = read_labels(folder / labels) if isinstance(labels, str) else labels_from(labels)
        info = _labelled(info, names, "--config")
    if section.inputs is not None:
        inputs = _specs(section.inputs, info.inputs, folder, "input")
        info = replace(info, inputs=inputs, recipe=_refitted(info, inputs))
    if section.outputs is not None:
        info = replace(info, outputs=_specs(section.outputs, info.outputs, folder, "output"))
    if section.recipe is not None:
        recipe = (info.recipe or default_recipe(info) or Recipe()).updated(section.recipe)
        over = f", over {info.origins['recipe']}" if "recipe" in info.origins else ""
        info = replace(info, recipe_problem="").decided(f"--config{over}", recipe=recipe)
        if info.inputs and not _takes(first := info.inputs[0], recipe):
            made = list(recipe.free_shape)
            if section.inputs:
                raise ValueError(f"the recipe makes {made}, but the input is {first}")
            resized = replace(first, shape=(*first.shape[:-3], *made))
            info = replace(info, inputs=(resized, *info.inputs[1:]))
    return info


def _refitted(info: ModelInfo, inputs: tuple[TensorSpec, ...]) -> Recipe | None:
    """The model's recipe, for other inputs. None leaves it to the default."""
    if not (info.recipe and inputs) or _takes(inputs[0], info.recipe):
        return info.recipe if inputs else None
    if not (info.is_spatial and (sized := _recipe_for(inputs, _SIDE))):
        return None
    mode = "squash" if info.recipe.varies else info.recipe.mode
    return info.recipe.updated({"mode": mode, "size": sized.size})


def _specs(
    written: list[_Tensor], stated: Sequence[TensorSpec], folder: Path, role: str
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


def _spec(tensor: _Tensor, own: TensorSpec | None, folder: Path) -> TensorSpec:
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
