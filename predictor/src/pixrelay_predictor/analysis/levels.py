"""Infers the levels and channel order that a model expects, by feeding it single-colour images.

"Levels" are the range of the input's values, such as 0 to 1 or 0 to 255. We infer them from what
reaches the first layer. A model whose levels are inferred starts without a stated recipe, so only
the usual normalisations count as evidence, and any other scale or offset is ignored.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.tensors import Array

# Gives the first layer's input for an image of one colour, or None if the model fails on it.
Stem = Callable[[Array], Array | None]

_DARK, _LIGHT = 0.25, 0.75
_UP_TO_1: dict[str, Any] = {"mean": 0, "std": 1}
_UP_TO_255: dict[str, Any] = {"scale": 1, **_UP_TO_1}
_IMAGENET_RED, _, _IMAGENET_BLUE = Recipe().mean
_SAME_MEAN = 0.02  # the means of Caffe, CLIP and ImageNet differ by less
_MOST = 0.9  # the share of values that must agree; those at a padded edge may differ


@dataclass(frozen=True)
class Shown:
    """What the model's own preprocessing reveals about the recipe that it needs."""

    levels: dict[str, Any] = field(default_factory=dict)  # fields of the recipe
    colours: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why the user must confirm them


def shown_by(stem: Stem, recipe: Recipe, *, takes_bytes: bool) -> Shown:
    """`recipe` gives the layout and the number of channels."""

    def arriving(*colour: float) -> Array | None:
        pixel = np.reshape(colour, (-1, 1, 1) if recipe.layout == "CHW" else -1)
        values = stem(pixel * (256 if takes_bytes else 1))
        return None if values is None else values.astype(np.float64).ravel()

    if (dark := arriving(_DARK)) is None:
        return Shown()

    def gains_for(*colour: float) -> Array:
        """The slope of each value against the input. It is 0 for constants, such as padding."""
        light = arriving(*colour)
        moves = light - dark if light is not None and light.shape == dark.shape else 0 * dark
        return np.where(np.abs(moves) > 5e-6, moves / (_LIGHT - _DARK), 0)

    if not (moved := (gains := gains_for(_LIGHT)) != 0).any():
        return Shown()
    means = _DARK - dark / np.where(moved, gains, 1)  # the levels that become 0
    levels = {} if takes_bytes else _levels(gains[moved], means[moved])
    if len(recipe.channels) == 1:
        return Shown(levels)
    first, last = (
        np.flatnonzero(moved & (gains_for(*colour) != 0))
        for colour in ((_LIGHT, _DARK, _DARK), (_DARK, _DARK, _LIGHT))
    )
    if not (first.size and last.size) or np.intersect1d(first, last).size:  # it mixes them
        return Shown(levels)
    white = 255 if levels == _UP_TO_255 else 1
    ends = [float(np.median(means[each])) / white for each in (first, last)]
    return _with_colours(levels, ends if levels or takes_bytes else [0, 0], first[0] > last[0])


def _levels(gains: Array, means: Array) -> dict[str, Any]:
    def scales_by(factor: float) -> Array:
        return (np.abs(gains / factor - 1) < 0.02) & (np.abs(means) < 0.01)

    # Inception's transform_input has a gain below 1, as it expects normalised input.
    up_to_1 = (means > 0.1) & (means < 0.9) & (gains > 0.99) & (gains < 260)
    up_to_255 = (means > 10) & (means < 245) & (gains > 0.99 / 256) & (gains < 1.01)
    if (up_to_255 | scales_by(1 / 255)).mean() > _MOST:
        return _UP_TO_255
    return _UP_TO_1 if (up_to_1 | scales_by(255)).mean() > _MOST else {}


def _with_colours(levels: dict[str, Any], means: list[float], swaps: bool) -> Shown:
    """`means` are what the model subtracts from the first and the last channel of its input."""
    if np.allclose(means, (_IMAGENET_RED, _IMAGENET_BLUE), rtol=0, atol=_SAME_MEAN):
        return Shown(levels)
    if np.allclose(means, (_IMAGENET_BLUE, _IMAGENET_RED), rtol=0, atol=_SAME_MEAN):
        return Shown(levels, {"channels": "BGR"})
    # In most sets of photos, red has a higher mean than blue.
    if swaps or means[1] - means[0] > _SAME_MEAN:
        does = "swaps red and blue itself" if swaps else "subtracts the highest mean last"
        return Shown(levels, problem=f"it {does}, so its recipe's channels may be RGB or BGR")
    return Shown(levels)


def after_batch_norm(shown: Shown, mean: Array, variance: Array) -> Shown:
    """Adds what the statistics of a model's first layer suggest, if that is a batch norm.

    They may have been learned from any data, so they only hint at the levels.
    """
    levels = _levels(1 / np.sqrt(variance + 1e-12), mean) if (variance != 1).any() else {}
    if shown.levels or not levels:
        return shown
    white = 255 if levels == _UP_TO_255 else 1
    problem = f"it begins with a batch norm, whose statistics suggest levels from 0 to {white}"
    return replace(shown, levels=levels, problem=problem)


def with_shown(
    facts: Facts, recipe: Recipe, spec: TensorSpec, shown: Shown, geometry: dict[str, Any]
) -> Facts:
    """Gives the facts the default `recipe`, minus the steps that the model does itself."""
    if shown.problem:  # it still takes tensors
        facts = replace(facts, recipe_problem=shown.problem, inputs=facts.inputs or (spec,))
    if not (fields := shown.levels | shown.colours | geometry):
        return facts
    fitted, is_known = recipe.updated(fields), bool(shown.levels) or spec.dtype == "UINT8"
    facts = replace(facts, has_unknown_levels=not is_known, shown_recipe=fitted)
    steps = ["resizes"] * bool(geometry) + ["normalises"] * bool(shown.levels or shown.colours)
    return facts.decided(f"the model {' and '.join(steps)} by itself", recipe=fitted)
