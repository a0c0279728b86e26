"""Applies a config section's `inputs`, `outputs` and `recipe` to a model."""

from collections.abc import Sequence
from dataclasses import replace

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import explain
from pixrelay.model.contract import TensorSpec, with_names
from pixrelay.model.facts import Facts
from pixrelay.model.overrides import Fields, TensorEdit
from pixrelay.resolver.recipes import default_recipe, recipe_fits, recipe_for_new_inputs


def edited(model: Facts, edit: TensorEdit) -> Facts:
    try:
        if edit.inputs is not None:
            inputs = _specs(edit.inputs, model.inputs, "input")
            recipe = recipe_for_new_inputs(model.recipe, inputs)
            model = replace(model, inputs=inputs, recipe=recipe, has_stated_inputs=True)
        if edit.outputs is not None:
            model = replace(model, outputs=_specs(edit.outputs, model.outputs, "output"))
        return model if edit.recipe is None else _with_recipe(model, edit.recipe, edit)
    except ValueError as error:
        raise StartupError(f"{edit.source}: {explain(error)}") from None


def _with_recipe(model: Facts, fields: Fields, edit: TensorEdit) -> Facts:
    default = default_recipe(replace(model, inputs=model.inputs[:1]))  # photos go to the first
    recipe = (model.recipe or default or Recipe()).updated(fields)
    origin = ", over ".join(filter(None, (edit.origin, model.origins.get("recipe"))))
    model = replace(model, recipe_problem="", has_unknown_levels=False).decided(
        origin, recipe=recipe
    )
    if not model.inputs or recipe_fits(recipe, first := model.inputs[0]):
        return model
    if edit.inputs:
        raise ValueError(f"the recipe makes {list(recipe.free_shape)}, but the input is {first}")
    resized = replace(first, shape=(*first.shape[:-3], *recipe.free_shape))
    return replace(model, inputs=(resized, *model.inputs[1:]))


def _specs(
    written: list[Fields], stated: Sequence[TensorSpec], role: str
) -> tuple[TensorSpec, ...]:
    """Completes each written spec from the model's, matched by name or else by position."""
    stated = with_names(stated, role)
    known = {spec.name: spec for spec in stated}
    by_name = all(fields.get("name") in known for fields in written)
    specs = []
    for index, fields in enumerate(written):
        own = known[fields["name"]] if by_name else next(iter(stated[index:]), None)
        try:
            if not (own or "shape" in fields):
                raise ValueError("give a shape or a sample")
            specs.append(replace(own or TensorSpec("FP32", ()), **fields))
        except ValueError as error:
            raise ValueError(f"{role}s.{index}: {error}") from None
    names = [spec.name for spec in with_names(specs, role)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two {role}s are called {twice[0]}")
    if role == "input":  # the model takes them all, in its own order
        changed = {spec.name: spec for spec in specs}
        specs = [*(known | changed).values()] if by_name else [*specs, *stated[len(specs) :]]
    return with_names(specs, role)
