"""The recipe that a model gets when nobody states one, and how a recipe follows the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.tasks import task_of
from pixrelay.tasks.box_layouts import LAYOUTS
from pixrelay.tensors import FLOATS

_SIDE = 224  # for a dynamic dimension


def with_default_recipe(model: Facts) -> Facts:
    """The mean and std are a guess, unless a UINT8 input or the box layout determines them."""
    recipe = default_recipe(model)
    is_known = layouts_recipe(model) or (model.inputs and model.inputs[0].dtype == "UINT8")
    return replace(model, recipe=recipe, has_unknown_levels=bool(recipe and not is_known))


def without_stated_recipe(model: Facts, origin: str) -> Facts:
    """Drops the model's stated recipe, but still skips the steps that the model does itself."""
    if model.shown_recipe:
        origin += ", less what the model does by itself"
    return replace(model, recipe=model.shown_recipe, recipe_problem="").noting(recipe=origin)


def with_imagenet(model: Facts, origin: str) -> Facts:
    """Confirms the default recipe on the user's word. A model that has its own keeps that."""
    is_open = not model.recipe or model.has_unknown_levels
    if not is_open or model.recipe_problem or not (recipe := model.recipe or default_recipe(model)):
        return model
    return replace(model, has_unknown_levels=False).decided(origin, recipe=recipe)


def how_to_state_one(model: Facts | ModelInfo) -> str:
    """Advice for an error message. It offers ImageNet's recipe only where that could be right."""
    fields = "its recipe's fields, as in --recipe '{size: 112, mode: squash, mean: 0.5, std: 0.5}'"
    where = "(beside other models, under recipe in its own config)"
    if model.recipe_problem or not default_recipe(model):
        return f"State {fields} {where}"
    return f"Give --recipe imagenet if it was trained so, or else {fields} {where}"


def default_recipe(model: Facts | ModelInfo) -> Recipe | None:
    """ImageNet's, fitted to the input and the task. None if the input is not shaped like images."""
    fields = {**layouts_recipe(model)}
    recipe = _imagenet_for(model.inputs, fields.pop("size", _SIDE))
    if recipe and fields:
        return recipe.updated(fields)
    return recipe.updated({"mode": "squash"}) if recipe and task_of(model).is_spatial else recipe


def layouts_recipe(model: Facts | ModelInfo) -> Mapping[str, Any]:
    return LAYOUTS[model.box_layout].recipe if model.box_layout else {}


def recipe_for_new_task(before: Facts, after: Facts) -> Recipe | None:
    """Swaps a default recipe for the new task's default, but keeps the model's normalisation."""
    recipe, old, new = before.recipe, default_recipe(before), default_recipe(after)
    if not (recipe and old and new):
        return recipe
    own = {name: value for name, value in recipe if value != getattr(old, name)}
    return new.updated(own) if own.keys() <= {"scale", "mean", "std", "channels"} else recipe


def recipe_for_new_inputs(recipe: Recipe | None, inputs: Sequence[TensorSpec]) -> Recipe | None:
    """The recipe with the inputs' size and layout. None leaves it to the default."""
    if not (recipe and inputs) or recipe_fits(recipe, inputs[0]):
        return recipe if inputs else None
    if inputs[0].dtype not in FLOATS or not (sized := _imagenet_for(inputs, _SIDE)):
        return None
    mode = "squash" if recipe.varies else recipe.mode
    fitted: dict[str, Any] = {"mode": mode, "size": sized.size, "layout": sized.layout}
    if len(sized.channels) != len(recipe.channels):
        fitted["channels"] = sized.channels
    return recipe.updated(fitted)


def recipe_fits(recipe: Recipe, spec: TensorSpec) -> bool:
    return len(spec.shape) in (3, 4) and all(
        wanted in (-1, size)
        for wanted, size in zip(spec.shape[-3:], recipe.free_shape, strict=True)
    )


def _imagenet_for(inputs: Sequence[TensorSpec], free_side: int) -> Recipe | None:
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
