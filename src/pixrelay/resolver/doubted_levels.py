"""Handles a model whose files mention a mean and std that we can't apply."""

from dataclasses import replace

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import Overrides


def with_doubted_levels(facts: Facts, overrides: Overrides, problem: str) -> Facts:
    """Photos are refused until the user states a recipe, which must include mean and std."""
    stated = {name for edit in overrides.edits for name in edit.recipe or ()}
    if stated and not ({"mean", "std"} <= stated or overrides.drops_stated_recipe):
        raise StartupError(f"{problem}. State both mean and std in its recipe")
    return replace(facts, recipe_problem=problem)
